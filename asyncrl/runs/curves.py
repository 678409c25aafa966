"""Learning curves, with intervals over seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from asyncrl.extras import require

_AXES = {"env_steps": "env steps", "seconds": "seconds of training"}


def points(rows: Sequence[Mapping[str, Any]], x: str, y: str) -> np.ndarray:
    """`[2, points]`. An evaluation stands at the step of its weights, not of the row it is in."""
    x = "eval/env_steps" if x == "env_steps" and y.startswith("eval/") else x
    pairs = [(row.get(x), row.get(y)) for row in rows]
    numbers = [pair for pair in pairs if all(isinstance(each, int | float) for each in pair)]
    return np.array(numbers, float).reshape(-1, 2).T


def band(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where all the curves have values: x, their mean, and half its 95% Student's t interval."""
    if len(curves) == 1:
        return curves[0][0], curves[0][1], np.zeros(curves[0].shape[1])
    low, high = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.linspace(low, high, 200 if low < high else int(low == high))
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    t = require("scipy.stats", "A plot").t.ppf(0.975, len(curves) - 1)
    return grid, values.mean(0), t * values.std(0, ddof=1) / np.sqrt(len(curves))


def draw(groups: Mapping[str, Sequence[np.ndarray]], x: str, y: str) -> Any:
    figure = require("matplotlib.figure", "A plot").Figure((8, 4), layout="constrained")
    axes, lines = figure.subplots(), {}
    for label, curves in groups.items():
        if curves := [curve for curve in curves if curve.size]:
            grid, mean, margin = band(curves)
            (line,) = axes.plot(grid, mean, marker="o" if len(grid) < 20 else "", markersize=4)
            axes.fill_between(
                grid, mean - margin, mean + margin, color=line.get_color(), alpha=0.15, lw=0
            )
            lines[line] = label + f" ({len(curves)} runs, 95% interval)" * (len(curves) > 1)
    axes.set_xlabel(_AXES[x])
    axes.set_ylabel(y, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.set_figheight(3.6 + 0.22 * len(lines))
    if lines:
        legend = figure.legend(lines, lines.values(), loc="outside lower left", frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure

"""The arithmetic of the results."""

import math
import statistics
from typing import Any

import numpy as np
from job import SOLVED
from scipy import stats

POINTS = 40

Curve = list[list[Any]]
"""`[steps trained on, seconds from the shell, mean return or None]` after each update."""


def of_curve(curve: Curve, warm_up: int) -> dict[str, Any]:
    first, last = next(point for point in curve if point[0] >= warm_up), curve[-1]
    scored = [point for point in curve if point[2] is not None]
    kept = np.unique(np.linspace(0, len(scored) - 1, min(POINTS, len(scored))).round())
    return {
        "steps_per_second": (last[0] - first[0]) / (last[1] - first[1]),
        "steps": last[0],
        "return_mean": last[2],
        "return_over_run": statistics.fmean(x[2] for x in scored) if scored else None,
        "start_up": curve[0][1],
        "solved": next((seconds for _, seconds, score in scored if score >= SOLVED), None),
        "curve": [scored[int(index)] for index in kept],
    }


def spread(runs: list[dict[str, Any]], figure: str) -> tuple[float, float, float]:
    """The median, least and greatest. A run that never got there took for ever."""
    values = [math.inf if run[figure] is None else run[figure] for run in runs]
    return statistics.median(values), min(values), max(values)


def interval(values: Any) -> tuple[Any, Any]:
    """The mean over the first axis, and the half-width of its 95% Student's t interval."""
    mean, count = np.mean(values, axis=0), len(values)
    if count < 2:
        return mean, mean * math.nan
    return mean, stats.t.ppf(0.975, count - 1) * np.std(values, axis=0, ddof=1) / math.sqrt(count)


def band(curves: list[Curve], axis: int) -> tuple[Any, Any, Any]:
    """A grid of steps (axis 0) or seconds (1) that every curve covers, and `interval` on it."""
    arrays = [np.array(curve) for curve in curves]
    grid = np.linspace(max(x[0, axis] for x in arrays), min(x[-1, axis] for x in arrays), 100)
    return grid, *interval([np.interp(grid, x[:, axis], x[:, 2]) for x in arrays])

"""The curves of defaults.py, as the tables and the figure of docs/defaults.md."""

import math
from pathlib import Path
from typing import NamedTuple

import figures
import numpy as np
from foreign_envs import COMPARED, ENVS, HELD_OUT
from matplotlib.figure import Figure
from report import fill
from scipy import stats
from stored_curves import Curve, Curves
from tables import table
from workloads import SB3

OURS, SECONDS = "asyncrl", 60
COLOURS = {OURS: "tab:blue", SB3: "tab:orange"}
CLOCK, STEPS, RETURN = range(3)
"""A point has the seconds since the shell started the run, its env steps and its recent return."""


class Standing(NamedTuple):
    """The returns of each side's seeds, at one time or after one number of steps."""

    ours: np.ndarray
    theirs: np.ndarray

    @property
    def verdict(self) -> str:
        """Level, unless Welch's t-test tells the means apart at 95%."""
        if not stats.ttest_ind(self.ours, self.theirs, equal_var=False).pvalue < 0.05:
            return "level"
        return "ahead" if self.ours.mean() > self.theirs.mean() else "**behind**"

    def cells(self) -> list[str]:
        return [_shown(self.ours), _shown(self.theirs), self.verdict]


def returns_at(seeds: dict[str, Curve], axis: int, where: float | np.ndarray) -> np.ndarray:
    """Each seed's return, which is NaN until its first episode has ended."""
    columns = [np.transpose(curve) for curve in seeds.values()]
    return np.array([np.interp(where, x[axis], x[RETURN], left=math.nan) for x in columns])


def standing(sides: dict[str, dict[str, Curve]], axis: int, where: float) -> Standing:
    return Standing(*(returns_at(sides[side], axis, where) for side in (OURS, SB3)))


def write(curves: Curves, docs: Path) -> None:
    """An env is left out until both sides have run it."""
    curves = {env: curves[env] for env in ENVS if {OURS, SB3} <= curves.get(env, {}).keys()}
    compared = {env: sides for env, sides in curves.items() if env in COMPARED}
    held_out = {env: sides for env, sides in curves.items() if env in HELD_OUT}
    tables = {"seconds": _by_seconds(compared), "held_out": _by_seconds(held_out)}
    fill(docs / "defaults.md", steps=_by_steps(curves), **tables)
    draw(compared).savefig(docs / "defaults.png", dpi=100)


def draw(curves: Curves) -> Figure:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    clock = np.arange(SECONDS + 1)
    for axes, (env, sides) in zip(figure.subplots(2, 4).flat, curves.items(), strict=False):
        for side, colour in COLOURS.items():
            returns = returns_at(sides[side], CLOCK, clock)
            axes.plot(clock / 60, returns.mean(0), color=colour, label=side)
            axes.fill_between(clock / 60, returns.min(0), returns.max(0), fc=colour, alpha=0.2)
        axes.set_title(env, fontsize=10)
        axes.set_xlim(0, SECONDS / 60)
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel("minutes on one core, start-up included", fontsize=10)
    figure.supylabel("training return", fontsize=10)
    return figure


def _by_seconds(curves: Curves) -> str:
    rows = []
    for env, sides in curves.items():
        ours, theirs = (np.mean([x[-1][STEPS] for x in sides[s].values()]) for s in (OURS, SB3))
        steps = f"{ours:,.0f} and {theirs:,.0f}"
        cells = standing(sides, CLOCK, SECONDS).cells()
        rows.append([f"`{ENVS[env].id.split(':')[-1]}`", ENVS[env].kind, *cells, steps])
    return table(["env", "kind", OURS, SB3, "asyncrl is", "steps"], rows)


def _by_steps(curves: Curves) -> str:
    rows = []
    for env, sides in curves.items():
        steps = min(x[-1][STEPS] for side in (OURS, SB3) for x in sides[side].values())
        rows.append([env, f"{steps:,}", *standing(sides, STEPS, steps).cells()])
    return table(["env", "steps", OURS, SB3, "asyncrl is"], rows)


def _shown(returns: np.ndarray) -> str:
    mean, half = figures.interval(returns)
    form = ",.0f" if abs(mean) >= 50 else ".1f" if abs(mean) >= 5 else ".2f"
    return f"{mean:{form}} ± {half:{form}}"

"""The plots of docs/benchmarks.md."""

import math

import figures
from matplotlib.figure import Figure
from standings import Standings
from workloads import LAYOUTS, SCALING_ENVS


def bars(all_standings: list[Standings]) -> Figure:
    heights = [len(standings.runs) + 0.5 for standings in all_standings]
    figure = Figure(figsize=(8, 0.24 * sum(heights) + 0.6 * len(heights)), layout="constrained")
    grid = figure.subplots(len(heights), height_ratios=heights, squeeze=False)
    for (axes,), standings in zip(grid, all_standings, strict=True):
        for side, runs in standings.runs.items():
            median, low, high = figures.spread(runs, standings.workload.figure)
            if median == math.inf:
                axes.text(0, axes.barh(side, 0)[0].get_center()[1], " never", va="center")
                continue
            colour = "tab:blue" if side.startswith("asyncrl") else "0.65"
            error = [[median - low], [high - median if high < math.inf else 0]]
            axes.barh(side, median, xerr=error, color=colour)
        unit = "seconds to solve, less is better" if standings.less_is_better else "steps/s"
        axes.invert_yaxis()
        axes.set_title(f"{standings.name}: {unit}", loc="left", fontsize=10)
    return figure


def curves(standings: Standings) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    grid = figure.subplots(1, 2, sharey=True)
    for axis, (axes, label) in enumerate(
        zip(grid, ("steps", "seconds from the shell"), strict=True)
    ):
        for side, runs in standings.scored.items():
            x, mean, half = figures.band([run["curve"] for run in runs], axis)
            axes.plot(x, mean, label=None if axis else side)
            axes.fill_between(x, mean - half, mean + half, alpha=0.15)
        axes.set(xlabel=label, xlim=(0, None), ylim=(0, 520))
    grid[0].set_ylabel("mean training return")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def scaling(standings: Standings) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, env in zip(figure.subplots(1, len(SCALING_ENVS)), SCALING_ENVS, strict=True):
        layouts = [x for x in LAYOUTS if x.env == env and str(x) in standings.runs]
        each = max((x for x in LAYOUTS if x.env == env), key=lambda x: x.processes).loops
        lines = {
            "more Loops in one process": [x for x in layouts if x.processes == 1],
            f"more processes of {each} Loops": [x for x in layouts if x.loops == each],
        }
        for label, line in lines.items():
            speeds = [standings.median(str(x)) for x in line]
            axes.plot([x.processes * x.loops for x in line], speeds, "o-", label=label)
        totals = sorted({x.processes * x.loops for x in layouts})
        axes.set_xscale("log", base=2)
        axes.set_xticks(totals, map(str, totals))
        axes.set(title=env, xlabel="Loops in all", ylabel="steps/s", ylim=(0, None))
        axes.legend(frameon=False)
    return figure

"""Plots the returns of runs against their steps. Runs of one name, such as seeds, share a panel.

python scripts/site/plot_learning.py docs/algorithms/ppo.png runs/ppo
"""

import sys

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import asyncrl


def draw(axes: Axes, run: asyncrl.Run, colour: str) -> None:
    seed, window = run.config["seed"], run.config["stop"]["window"]
    for prefix, label, style in [
        ("", f"training, last {window}", "-"),
        ("eval/", "evaluation", "o"),
    ]:
        rows = [row for row in run.metrics if row.get(f"{prefix}return_mean") is not None]
        if rows:
            curve = ([row[prefix + key] for row in rows] for key in ("env_steps", "return_mean"))
            axes.plot(*curve, style, color=colour, label=f"seed {seed}: {label}", clip_on=False)
    if run.summary["return_mean"] is None:  # From a dataset, there are no training episodes.
        rows = [row for row in run.metrics if "learner/loss" in row]
        curve = ([row[key] for row in rows] for key in ("env_steps", "learner/loss"))
        twin = axes.twinx()
        twin.plot(*curve, color="grey")
        twin.set_ylabel("loss", color="grey")


def main(output: str, *folders: str) -> None:
    panels: dict[str, list[asyncrl.Run]] = {}
    for run in map(asyncrl.Run, folders):
        panels.setdefault(run.summary["name"], []).append(run)
    figure = Figure(figsize=(2.5 + 4 * len(panels), 3), layout="constrained")
    (row,) = figure.subplots(1, len(panels), squeeze=False)
    for axes, (name, runs) in zip(row, panels.items(), strict=True):
        for number, run in enumerate(runs):
            draw(axes, run, f"C{number}")
        axes.set(title=name, xlabel="env steps", ylabel="mean return")
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=min(0, axes.get_ylim()[0]))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        height = "center" if runs[0].summary["return_mean"] is None else "lower"
        axes.legend(loc=f"{height} right", fontsize="small")
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])

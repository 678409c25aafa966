"""Plots the training return of runs side by side, as in docs/algorithms.md.

python scripts/plot_curves.py docs/curves.png runs/pong runs/halfcheetah
"""

import sys

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import asyncrl


def main(output: str, *folders: str) -> None:
    figure = Figure(figsize=(4.2 * len(folders), 3), layout="constrained")
    (row,) = figure.subplots(1, len(folders), squeeze=False)
    for axes, run in zip(row, map(asyncrl.Run, folders), strict=True):
        rows = [x for x in run.metrics if x["return_mean"] is not None]
        axes.plot([x["env_steps"] for x in rows], [x["return_mean"] for x in rows])
        window = run.config["stop"]["window"]
        axes.set(title=run.summary["name"], xlabel="env steps", ylabel=f"return, mean of {window}")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])

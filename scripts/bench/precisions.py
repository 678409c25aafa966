"""Trains in bf16 and in float32, a run on each core, and draws their curves in docs/.

python scripts/bench/precisions.py [--matching REGEX] [--again]
"""

import stored_curves
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scores import train
from shell import ROOT
from stored_curves import Curve, Curves

import asyncrl

STORED, FIGURE = ROOT / "docs/precisions.json", ROOT / "docs/precisions.png"
TASKS = {
    "PPO on Pong": "algo=ppo env=pong stop.steps=250_000 stop.schedule_steps=10_000_000",
    "SAC on HalfCheetah": (
        "algo=sac env.id=HalfCheetah-v5 actors.loops=1 algo.learning_starts=10_000 stop.window=5 "
        "stop.steps=100_000"
    ),
    "SAC on Pendulum, rewards times 100": (
        "algo=sac env=pendulum env.reward_scale=100 model.hidden=[256,256] stop.steps=10_000"
    ),
}
COLOURS = {"float32": "0.45", "bf16": "tab:blue"}
SEEDS, POINTS = 2, 40


def curve(task: str, precision: str, seed: int) -> Curve:
    """Env steps, and the mean return of the last training episodes."""
    overrides = f"{TASKS[task]} eval.every=null precision={precision} seed={seed}"
    rows = asyncrl.Run(train(overrides, overrides)).metrics
    scored = [x for x in rows if x["return_mean"] is not None]
    points = [[x["env_steps"], round(x["return_mean"], 1)] for x in scored]
    return points[:: -max(len(points) // POINTS, 1)][::-1]


def draw(curves: Curves) -> Figure:
    figure = Figure(figsize=(3.6 * len(curves), 2.8), layout="constrained")
    (row,) = figure.subplots(1, len(curves), squeeze=False)
    for axes, (task, by_precision) in zip(row, curves.items(), strict=True):
        for precision, by_seed in by_precision.items():
            for number, points in enumerate(by_seed.values()):
                label = None if number else precision
                axes.plot(*zip(*points, strict=True), color=COLOURS[precision], label=label)
        axes.set(xlabel="env steps", ylabel="mean return")
        axes.set_title(task, fontsize=10)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    return figure


def main() -> None:
    runs = [(task, x, seed) for seed in range(SEEDS) for task in TASKS for x in COLOURS]
    stored_curves.measure(STORED, stored_curves.wanted(STORED, runs, __doc__), curve)
    draw(stored_curves.read(STORED)).savefig(FIGURE, dpi=100)


if __name__ == "__main__":
    main()

"""Trains in bf16 and in float32, a run on each core, and draws their curves in docs/.

python scripts/bench/precisions.py [--matching REGEX] [--again]
"""

import argparse
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scores import train
from shell import ROOT

import asyncrl
from asyncrl import cpu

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

Curves = dict[str, dict[str, dict[str, list[list[float]]]]]
"""By task, precision and seed: env steps, and the mean return of the last training episodes."""


def curve(task: str, precision: str, seed: int) -> list[list[float]]:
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matching", default="", metavar="REGEX", help="of `TASK PRECISION SEED`")
    parser.add_argument("--again", action="store_true", help="also run those that have a curve")
    arguments, lock = parser.parse_args(), threading.Lock()
    curves: Curves = json.loads(STORED.read_text()) if STORED.exists() else {}

    def measure(task: str, precision: str, seed: int) -> None:
        name, stored = f"{task} {precision} {seed}", curves.get(task, {}).get(precision, {})
        if re.search(arguments.matching, name) and (arguments.again or str(seed) not in stored):
            points = curve(task, precision, seed)
            print(f"{name}: {points[-1][1]}", flush=True)
            with lock:
                curves.setdefault(task, {}).setdefault(precision, {})[str(seed)] = points
                STORED.write_text(json.dumps(curves, sort_keys=True) + "\n")

    jobs = [(task, x, seed) for seed in range(SEEDS) for task in TASKS for x in COLOURS]
    with ThreadPoolExecutor(cpu.cores()) as pool:
        list(pool.map(lambda job: measure(*job), jobs))
    draw(json.loads(STORED.read_text())).savefig(FIGURE, dpi=100)


if __name__ == "__main__":
    main()

"""Trains with default settings on other people's envs, beside Stable-Baselines3's, a run on each
core, and rewrites docs/defaults.md and its figure.

python scripts/bench/defaults.py [--matching REGEX] [--again]
"""

import os
import queue
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import defaults_report
import numpy as np
import shell
import sides
import stored_curves
from defaults_report import OURS, SECONDS
from foreign_envs import ENVS, LOG
from shell import HERE, ROOT
from stored_curves import Curve
from workloads import SB3

STORED = ROOT / "docs/defaults.json"
PACKAGES = ROOT / ".bench/foreign_envs"
"""On every side's PYTHONPATH, so that all of them run the same code of each env."""
SEEDS, SECONDS_PER_POINT = 3, 2
LAST_SHARE, LEAST_EPISODES = 0.2, 10


def install_envs() -> None:
    pins, stamp = HERE / "pins/foreign_envs.txt", PACKAGES / "pins.txt"
    if not (stamp.exists() and stamp.read_text() == pins.read_text()):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", PACKAGES, "--requirement", pins], check=True)
        stamp.write_text(pins.read_text())


def curve_of(episodes: np.ndarray) -> Curve:
    """From `[seconds, steps, return]` of each episode, the same of the run at even times.

    A run's return is the mean of the episodes that ended in the last fifth of its steps so far,
    or of its last ten if those are more.
    """
    seconds, steps, returns = episodes.T
    curve = []
    for now in range(SECONDS_PER_POINT, SECONDS + 1, SECONDS_PER_POINT):
        if count := int((seconds <= now).sum()):
            recent = int((steps[:count] > (1 - LAST_SHARE) * steps[count - 1]).sum())
            score = returns[:count][-max(recent, LEAST_EPISODES) :].mean()
            curve.append([now, int(steps[count - 1]), float(f"{score:.4g}")])
    return curve


def train(env: str, side: str, seed: int, core: int) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        if side == OURS:
            command = [sys.executable, "-m", "asyncrl", "train", "env.factory=foreign_envs.make"]
            command += [f"env.kwargs.name={env}", f"seed={seed}", f"run.dir={folder}/run"]
            command += ["stop.steps=null", f"stop.seconds={SECONDS}"]
        else:
            command = [sides.install(side), "peer_defaults.py", env, str(seed)]
        log, ends = Path(folder, "episodes"), time.time() + SECONDS
        finished = shell.run(
            ["taskset", "--cpu-list", str(core), *command],
            Path(folder),
            timeout=3 * SECONDS,
            makes=log.name,
            until=lambda: time.time() > ends,
            **{LOG: str(log), "PYTHONPATH": str(PACKAGES), "ASYNCRL_HOME": folder},
        )
        return curve_of(np.loadtxt(log, ndmin=2) - [finished.began, 0, 0])


def main() -> None:
    runs = [(env, x, seed) for seed in range(SEEDS) for env in ENVS for x in (OURS, SB3)]
    if runs := stored_curves.wanted(STORED, runs, __doc__):
        install_envs()
    if any(side == SB3 for _, side, _ in runs):
        sides.install(SB3)
    free_cores: queue.SimpleQueue[int] = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def train_on_a_free_core(env: str, side: str, seed: int) -> Curve:
        core = free_cores.get()
        try:
            return train(env, side, seed, core)
        finally:
            free_cores.put(core)

    stored_curves.measure(STORED, runs, train_on_a_free_core)
    defaults_report.write(stored_curves.read(STORED), ROOT / "docs")


if __name__ == "__main__":
    main()

"""Trains with default settings on other people's envs, beside the peers' defaults, a run on each
core, and rewrites docs/defaults.md and its figure.

python scripts/bench/defaults.py [--matching REGEX] [--again]
"""

import argparse
import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import defaults_report
import numpy as np
import shell
import sides
from defaults_report import OURS, SECONDS, Curve, Curves
from foreign_envs import ENVS, LOG
from shell import HERE, ROOT
from workloads import SB3

STORED = ROOT / "docs/defaults.json"
MODULES = {SB3: "stable_baselines3"}
SEEDS, SECONDS_PER_POINT = 3, 2
LAST_SHARE, LEAST_EPISODES = 0.2, 10


def install_envs() -> Path:
    """A folder for every side's PYTHONPATH, so that all of them run the same code of each env."""
    pins, folder = HERE / "pins/foreign_envs.txt", ROOT / ".bench/foreign_envs"
    stamp = folder / "pins.txt"
    if not (stamp.exists() and stamp.read_text() == pins.read_text()):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", folder, "--requirement", pins], check=True)
        stamp.write_text(pins.read_text())
    return folder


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


def train(env: str, side: str, seed: int, core: int, overrides: list[str]) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        if side == OURS:
            command = [sys.executable, "-m", "asyncrl", "train", "env.factory=foreign_envs.make"]
            command += [f"env.kwargs.name={env}", f"seed={seed}", f"run.dir={folder}/run"]
            command += ["stop.steps=null", f"stop.seconds={SECONDS}", *overrides]
        else:
            command = [sides.install(side), "peer_defaults.py", MODULES[side], env, str(seed)]
        log, ends = Path(folder, "episodes"), time.time() + SECONDS
        finished = shell.run(
            ["taskset", "--cpu-list", str(core), *command],
            Path(folder),
            timeout=3 * SECONDS,
            makes=log.name,
            until=lambda: time.time() > ends,
            **{LOG: str(log), "PYTHONPATH": str(install_envs()), "ASYNCRL_HOME": folder},
        )
        return curve_of(np.loadtxt(log, ndmin=2) - [finished.began, 0, 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matching", default="", metavar="REGEX", help="of `ENV SIDE SEED`")
    parser.add_argument("--again", action="store_true", help="also run those that have a curve")
    arguments, lock = parser.parse_args(), threading.Lock()
    curves: Curves = json.loads(STORED.read_text()) if STORED.exists() else {}
    free_cores: queue.SimpleQueue[int] = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def is_wanted(env: str, side: str, seed: int) -> bool:
        lacking = arguments.again or str(seed) not in curves.get(env, {}).get(side, {})
        return lacking and bool(re.search(arguments.matching, f"{env} {side} {seed}"))

    def measure(env: str, side: str, seed: int) -> None:
        core = free_cores.get()
        try:
            curve = train(env, side, seed, core, [])
        finally:
            free_cores.put(core)
        print(f"{env} {side} {seed}: {curve[-1][2]} at {curve[-1][1]:,} steps", flush=True)
        with lock:
            curves.setdefault(env, {}).setdefault(side, {})[str(seed)] = curve
            STORED.write_text(json.dumps(curves, sort_keys=True, separators=(",", ":")) + "\n")

    jobs = [(env, x, seed) for seed in range(SEEDS) for env in ENVS for x in (OURS, *MODULES)]
    if jobs := [job for job in jobs if is_wanted(*job)]:
        install_envs()
        for side in {side for _, side, _ in jobs} - {OURS}:
            sides.install(side)
    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        list(pool.map(lambda job: measure(*job), jobs))
    defaults_report.write(curves, ROOT / "docs")


if __name__ == "__main__":
    main()

"""A JSON file of learning curves, which a script fills with the runs that it lacks."""

import argparse
import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from asyncrl import cpu

Curve = list[list[float]]
Curves = dict[str, dict[str, dict[str, Curve]]]
"""By task, side and seed."""
Run = tuple[str, str, int]
"""A task, a side and a seed."""


def read(file: Path) -> Curves:
    return json.loads(file.read_text()) if file.exists() else {}


def wanted(file: Path, runs: list[Run], description: str | None) -> list[Run]:
    """The runs that the command line asks for. By default those are the ones with no curve."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--matching", default="", metavar="REGEX", help="of `TASK SIDE SEED`")
    parser.add_argument("--again", action="store_true", help="also run those that have a curve")
    arguments, curves = parser.parse_args(), read(file)
    return [
        (task, side, seed)
        for task, side, seed in runs
        if re.search(arguments.matching, f"{task} {side} {seed}")
        and (arguments.again or str(seed) not in curves.get(task, {}).get(side, {}))
    ]


def measure(file: Path, runs: list[Run], train: Callable[[str, str, int], Curve]) -> None:
    """Train a run on each core, and store each curve as it comes."""
    curves, lock = read(file), threading.Lock()

    def add(task: str, side: str, seed: int) -> None:
        curve = train(task, side, seed)
        print(f"{task} {side} {seed}: {curve[-1][-1]}", flush=True)
        with lock:
            curves.setdefault(task, {}).setdefault(side, {})[str(seed)] = curve
            file.write_text(json.dumps(curves, sort_keys=True, separators=(",", ":")) + "\n")

    with ThreadPoolExecutor(cpu.cores()) as pool:
        list(pool.map(lambda run: add(*run), runs))

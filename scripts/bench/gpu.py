"""Runs the workloads that need a GPU, within a deadline. Leave the machine otherwise idle.

All sides start and compile side by side, and then take turns while the others are paused.
bench.json and bench.md are rewritten after every turn, and bench.log has what the sides printed.
"""

import argparse
import dataclasses
import importlib.util
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpu_report import NOT_RUN, Report
from peer_leanrl import SCRIPTS
from shell import Failed, machine
from turns import POLL_SECONDS, SETTLING, Entrant, Running
from workloads import LEANRL, ON_A_GPU, SECONDS, WORKLOADS

Key = tuple[str, str]
"""A workload, and one of its sides."""
_SHORTEST_WINDOW = 3.0
_OVERHEAD = SETTLING + 0.7
"""Of a turn. A window also waits for a row at each of its ends."""
_WARMING_SHARE, _PATIENCE_SHARE = 0.55, 0.05
"""Of the whole time: what the warm-up may take, and what a turn may take beyond its window."""


class Contest:
    def __init__(self, report: Report, seconds: float) -> None:
        self._report, self._seconds = report, seconds
        self._deadline = time.monotonic() + seconds
        self._running: dict[Key, Running] = {}

    def run(
        self, entrants: dict[Key, Entrant], rounds: dict[Key, int], window: float | None
    ) -> None:
        """With no `window`, each round has the longest with which all of the turns fit."""
        try:
            for key, entrant in entrants.items():
                self._running[key] = Running(entrant)
            self._warm()
            for number in range(max(rounds.values(), default=0)):
                turns = sum(max(rounds[key] - number, 0) for key in self._running)
                fitting = self._left / max(turns, 1) - _OVERHEAD
                seconds = window or min(max(fitting, _SHORTEST_WINDOW), SECONDS)
                for key in [key for key in self._running if number < rounds[key]]:
                    self._time(key, number, seconds)
        finally:
            for key in list(self._running):
                self._end(key)

    @property
    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def _warm(self) -> None:
        cold, limit = list(self._running), _WARMING_SHARE * self._seconds
        while cold and (spent := self._seconds - self._left) < limit:
            time.sleep(10 * POLL_SECONDS)
            for key in list(cold):
                try:
                    if not self._running[key].pause_if_warm():
                        continue
                    print(f"{', '.join(key)}: warm after {spent:.0f} s", flush=True)
                except Failed as error:
                    self._fail(key, str(error))
                cold.remove(key)
        for key in cold:
            steps = self._running[key].steps
            self._fail(key, f"had not warmed up after {limit:.0f} s and {steps:,} steps")

    def _time(self, key: Key, number: int, seconds: float) -> None:
        if self._left < seconds + _OVERHEAD:
            self._report.add(*key, {"failed": f"{NOT_RUN}no time was left for turn {number + 1}"})
            return
        timeout = min(seconds + _OVERHEAD + _PATIENCE_SHARE * self._seconds, self._left + _OVERHEAD)
        try:
            self._report.add(*key, self._running[key].turn(seconds, timeout))
        except Failed as error:
            self._fail(key, str(error))

    def _fail(self, key: Key, why: str) -> None:
        self._report.add(*key, {"failed": why})
        self._end(key)

    def _end(self, key: Key) -> None:
        self._report.log(*key, self._running.pop(key).close())


def find_script(checkout: Path, algorithm: str) -> Path:
    found = sorted(checkout.resolve().rglob(name := SCRIPTS[algorithm]))
    if len(found) != 1:
        sys.exit(
            f"{checkout} has {len(found)} files named {name}, but must have one. Give a checkout "
            "of github.com/meta-pytorch/LeanRL as LEANRL."
        )
    return found[0]


def name_of_gpu() -> str:
    """From a process of its own, so that this one holds no CUDA context."""
    code = "import torch; print(torch.cuda.get_device_name(), torch.__version__, sep=', torch ')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if result.returncode:
        sys.exit(
            f"{result.stderr.splitlines()[-1]}\nThe workloads cannot run: torch finds no CUDA "
            "device. Use a machine with an NVIDIA GPU and a CUDA build of torch, or rehearse with "
            "`--device cpu`."
        )
    return result.stdout.strip()


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=" ".join(ON_A_GPU))
    parser.add_argument("--results", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--seconds", type=float, required=True, help="the deadline")
    parser.add_argument("--leanrl", type=Path, metavar="FOLDER", help="a checkout of LeanRL")
    parser.add_argument("--window", type=float, help="seconds to time; the default is what fits")
    parser.add_argument("--turns", type=int, help="how often each side is timed; the default is 3")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    parser.add_argument("--eager", action="store_true", help="rehearse without compiling")
    given = parser.parse_args(argv)
    if unknown := set(given.workloads) - set(ON_A_GPU):
        parser.error(f"unknown workload {min(unknown)}; choose from {', '.join(ON_A_GPU)}")
    for name in "seconds", "window", "turns":
        if (value := getattr(given, name)) is not None and not value > 0:
            parser.error(f"--{name} is {value}, but must be above 0")
    return given


def entrants_of(given: argparse.Namespace) -> tuple[dict[Key, Entrant], dict[Key, str]]:
    """The sides that can run, and the reason for each of the others."""
    entrants, absent = {}, {}
    for name in given.workloads or ON_A_GPU:
        for side, entrant in WORKLOADS[name].sides.items():
            job = dataclasses.replace(entrant.job, device=given.device, compile=not given.eager)
            if given.device == "cpu":  # It has no graphs to record, and its batches take long.
                job = dataclasses.replace(job, warm_up=job.warm_up // 5)
            if side == LEANRL and given.leanrl:
                job = dataclasses.replace(job, script=str(find_script(given.leanrl, job.algorithm)))
            if side == LEANRL and not given.leanrl:
                absent[name, side] = "no checkout was given as LEANRL"
            elif side == "SBX" and not importlib.util.find_spec("jax"):
                absent[name, side] = "JAX is not installed"
            else:
                entrants[name, side] = entrant._replace(job=job)
    return entrants, absent


def main(argv: list[str]) -> int:
    began, given = time.monotonic(), parse(argv)
    entrants, absent = entrants_of(given)
    where = f"{name_of_gpu()}, {machine()}" if given.device == "cuda" else machine()
    rehearsal = given.device == "cpu" or given.eager
    report = Report(given.results, given.workloads or ON_A_GPU, where, rehearsal)
    for key, why in absent.items():
        report.add(*key, {"failed": NOT_RUN + why})
    rounds = {
        (name, side): 1 if side in WORKLOADS[name].once else given.turns or WORKLOADS[name].seeds
        for name, side in entrants
    }
    try:
        Contest(report, given.seconds - (time.monotonic() - began)).run(
            entrants, rounds, given.window
        )
    except KeyboardInterrupt:
        print(f"Interrupted. The turns that had finished are in {given.results}.")
        return 130
    finally:
        print(f"\n{report.text()}")
    return int(not all(report.is_sound(*key) for key in entrants))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the sides are ended.
    sys.exit(main(sys.argv[1:]))

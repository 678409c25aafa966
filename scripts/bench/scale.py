"""Measures the workload `scale`: many actors with sleeping envs, on hosts that are namespaces.

    python scripts/bench/scale.py                  # all runs, into docs/sizing.json. It needs root.
    python scripts/bench/scale.py '*-256-8'        # the runs whose names match
    python scripts/bench/scale_report.py docs      # writes the tables of docs/sizing.md

A run's name is its algorithm, its actors and its hosts, and then any further settings.
"""

import argparse
import contextlib
import dataclasses
import fnmatch
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
import shell
from hosts import INTERFACE, Host, Traffic, make_hosts
from scale_cases import ACTORS, BATCH, CASES, RATE, ROLLOUT, STEADY, Case, Cost, Link, Result

import asyncrl
from asyncrl.launch.readings import Figures, Reading
from asyncrl.launch.viewer import Viewer
from asyncrl.runs.faults import count_faults
from asyncrl.runs.folder import LIVE, WATCH

HERE = Path(__file__).resolve().parent
PATIENCE = 300
"""The seconds that a run may take to start, or to train on its next batches."""
ATTEMPTS, WINDOWS = 4, 2
"""How often the parts are asked for their figures, and how often a run is timed, at most."""
MANY = re.compile(r"(actor|relay|lease|launcher|forkserver)-")
"""The kinds of process of which only the busiest is kept."""


class Thread(NamedTuple):
    name: str
    seconds: float


class Totals(NamedTuple):
    """What a run has used so far, read in the pause between two of the learner's batches."""

    metrics: dict[str, float]
    parts: dict[str, Figures]
    interfaces: list[Traffic]
    threads: dict[int, dict[int, Thread]]
    """By the id of the process, and then by that of the thread."""
    machine_seconds: float
    """The CPU time of every program on the machine."""
    faults: int
    time: float


class LiveRun:
    """`asyncrl train` on the first host, and `asyncrl join` on each of the others."""

    def __init__(self, case: Case, hosts: list[Host], folder: Path) -> None:
        self._case, self._hosts, self._folder = case, hosts, folder
        self.launchers: list[subprocess.Popen] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Yields once every actor has taken a step."""
        case, (first, *others) = self._case, self._hosts
        (started := self._folder / "started").mkdir()
        own = f"+env.kwargs.started={started}", f"network.interface={INTERFACE}", "run.dir=run"
        try:
            self._start(first, "train", *case.settings(), *own)
            self._wait_until((self._folder / "run" / LIVE / "heartbeat").exists)
            for host in others:
                self._start(host, "join", "run", f"--processes={case.actors // case.hosts}")
            self._wait_until(lambda: len(list(started.iterdir())) >= case.actors)
            yield
        finally:
            self._stop()

    def totals_after(self, batches: int) -> Totals:
        """If a part is too slow to give its figures, this takes them a batch later."""
        for attempt in range(ATTEMPTS):
            if totals := self._totals_after(1 if attempt else batches):
                return totals
        raise RuntimeError(f"The parts of {self._case.name} do not give their figures in time.")

    def viewer(self) -> Viewer:
        return Viewer(next((self._folder / "run" / LIVE).glob(f"*/{WATCH}")))

    def output(self) -> str:
        return (self._folder / "output").read_text()[-4000:]

    def _totals_after(self, batches: int) -> Totals | None:
        """Each batch has a row of metrics."""
        rows = len(self._rows()) + batches
        self._wait_until(lambda: len(self._rows()) >= rows)
        # Unlike `read`, a trace spends no CPU time on measuring memory. It begins after most of a
        # second, by which time the hosts have the batch's weights.
        readings, _ = self.viewer().trace(0.01)
        if not all(x.figures for x in readings):
            return None
        metrics = msgspec.json.decode(self._rows()[-1])
        interfaces = [host.traffic() for host in self._hosts]
        family = [psutil.Process(x.pid) for x in self.launchers]
        family += [child for x in family for child in x.children(recursive=True)]
        threads, cores = {x.pid: _threads(x.pid) for x in family}, psutil.cpu_times()
        busy = cores.user + cores.nice + cores.system + cores.irq + cores.softirq
        parts = {x.name: x.figures for x in readings}
        faults = count_faults(self._folder / "run")
        return Totals(metrics, parts, interfaces, threads, busy, faults, time.monotonic())

    def _rows(self) -> list[bytes]:
        path = self._folder / "run/metrics.jsonl"
        return path.read_bytes().split(b"\n")[:-1] if path.exists() else []

    def _start(self, host: Host, *words: str) -> None:
        command = [*host.prefix, sys.executable, "-m", "asyncrl", *words]
        paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        with (self._folder / "output").open("a") as output:
            launcher = subprocess.Popen(
                command,
                cwd=self._folder,
                env=os.environ | {"PYTHONPATH": paths},
                stdout=output,
                stderr=output,
            )
        self.launchers.append(launcher)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline or any(x.poll() is not None for x in self.launchers):
                raise RuntimeError(f"{self._case.name} has stalled or ended:\n{self.output()}")
            time.sleep(0.05)

    def _stop(self) -> None:
        for launcher in self.launchers[:1]:  # The others end with it.
            launcher.send_signal(signal.SIGTERM)
        for launcher in self.launchers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(30)
            launcher.kill()


def measure(case: Case, seconds: float) -> Result:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name, make_hosts(case.hosts) as hosts:
        delayed = all(host.delay(0.5) for host in hosts)
        run = LiveRun(case, hosts, folder := Path(name))
        with run.running():
            time.sleep(ROLLOUT * case.sleep)  # The last actor to start fills its first fragment.
            start, end = _steady_window(run, round(seconds * RATE / BATCH))
            readings = run.viewer().read()
        if end.faults:
            print(f"{case.name} had {end.faults} faults:\n{run.output()}", file=sys.stderr)
        if end.faults > start.faults:
            raise RuntimeError("A fault came while the run was timed, and spoils its figures.")
        weights = asyncrl.load(folder / "run").model.state_dict().values()
    steps, timed = end.metrics["env_steps"] - start.metrics["env_steps"], end.time - start.time
    by_pid = {pid: _cost(pid, start, end, steps) for pid in end.threads}
    cpu = sum(x.cpu for x in by_pid.values())
    costs = {x.name: _with_messages(by_pid.pop(x.pid), x, start, end, steps) for x in readings}
    costs |= {f"launcher-{x.pid}": by_pid.pop(x.pid) for x in run.launchers}
    costs |= {f"forkserver-{pid}": cost for pid, cost in by_pid.items()}
    return Result(
        machine=shell.machine(),
        load=max(end.machine_seconds - start.machine_seconds - cpu * steps / 1e6, 0) / timed,
        delayed=delayed,
        warm_up=start.time - began,
        seconds=timed,
        steps_per_second=steps / (end.metrics["seconds"] - start.metrics["seconds"]),
        collected=_collected(start, end),
        return_mean=end.metrics["return_mean"],
        model_bytes=sum(x.nbytes for x in weights),
        cpu=cpu,
        costs=_busiest_of_each_kind(costs),
        links=_links(hosts, readings, start, end, versions=steps / BATCH),
    )


def _steady_window(run: LiveRun, batches: int) -> tuple[Totals, Totals]:
    """A queue that fills or drains would distort both the rate and the costs for each step."""
    end = run.totals_after(1)
    for _ in range(WINDOWS):
        start, end = end, run.totals_after(batches)
        if abs(_collected(start, end) - 1) <= STEADY:
            break
    return start, end


def _collected(start: Totals, end: Totals) -> float:
    actors = [name for name in end.parts if name.startswith("actor-")]
    steps = sum(
        end.parts[x].own.get("steps", 0) - start.parts[x].own.get("steps", 0) for x in actors
    )
    return steps / (end.metrics["env_steps"] - start.metrics["env_steps"])


def _threads(pid: int) -> dict[int, Thread]:
    """The scheduler counts nanoseconds, where psutil would give hundredths of a second."""
    found = {}
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            seconds = int((task / "schedstat").read_text().split()[0]) / 1e9
            found[int(task.name)] = Thread((task / "comm").read_text(), seconds)
    return found


def _cost(pid: int, start: Totals, end: Totals, steps: float) -> Cost:
    before, threads = (
        {k: x.seconds for k, x in start.threads.get(pid, {}).items()},
        end.threads[pid],
    )
    used = {key: (x.seconds - before.get(key, 0)) * 1e6 / steps for key, x in threads.items()}
    cpu, event_loop = sum(used.values()), used.pop(pid, 0)
    network = sum(used.pop(key) for key, x in threads.items() if x.name.startswith("ZMQ"))
    return Cost(cpu, event_loop, network, work=max(used.values(), default=0))


def _with_messages(cost: Cost, part: Reading, start: Totals, end: Totals, steps: float) -> Cost:
    before, after = start.parts[part.name], end.parts[part.name]
    return dataclasses.replace(
        cost,
        calls=(after.calls - before.calls) / steps,
        received=(after.received_bytes - before.received_bytes) / steps,
        sent=(after.sent_bytes - before.sent_bytes) / steps,
        megabytes=((part.usage and part.usage.memory_bytes) or 0) / 1e6,
    )


def _links(
    hosts: list[Host], readings: list[Reading], start: Totals, end: Totals, versions: float
) -> list[Link]:
    relayed = {
        x.host: end.parts[x.name].received_bytes - start.parts[x.name].received_bytes
        for x in readings
        if x.name.startswith("relay-")
    }
    return [
        Link(
            received=(after.received - before.received) / versions,
            sent=(after.sent - before.sent) / versions,
            relayed=relayed.get(host.name, 0) / versions,
        )
        for host, before, after in zip(hosts, start.interfaces, end.interfaces, strict=True)
    ]


def _busiest_of_each_kind(costs: dict[str, Cost]) -> dict[str, Cost]:
    busiest: dict[str, Cost] = {}
    for name, cost in sorted(costs.items(), key=lambda item: -item[1].cpu):
        busiest.setdefault(kind[1] if (kind := MANY.match(name)) else name, cost)
    return busiest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--seconds", type=float, default=8, help="how long each run is timed")
    parser.add_argument("--to", type=Path, default=HERE.parents[1] / "docs/sizing.json")
    arguments = parser.parse_args()
    if arguments.seconds <= 0 or arguments.seconds % (period := max(ACTORS) * ROLLOUT / RATE):
        parser.error(
            f"--seconds must be a multiple of {period:g}, the time of the slowest fragment."
        )
    names = [case.name for case in CASES]
    for pattern in arguments.patterns:
        if not fnmatch.filter(names, pattern):
            parser.error(f"{pattern} matches none of: {', '.join(names)}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The hosts are then removed.
    results = msgspec.json.decode(arguments.to.read_bytes()) if arguments.to.exists() else {}
    for case in CASES:
        if any(fnmatch.fnmatch(case.name, x) for x in arguments.patterns):
            began = time.monotonic()
            results[case.name] = result = measure(case, arguments.seconds)
            arguments.to.write_bytes(msgspec.json.encode(results) + b"\n")
            rate, seconds = result.steps_per_second / RATE, time.monotonic() - began
            print(
                f"{case.name}: {rate:.0%} of the ideal rate. It took {seconds:.0f} s.", flush=True
            )


if __name__ == "__main__":
    main()

"""Measures the workload `scale`: many actors with sleeping envs, on hosts that are namespaces.

    python scripts/bench/scale.py                  # all runs, into docs/sizing.json. It needs root.
    python scripts/bench/scale.py '*-256-8'        # the runs whose names match
    python scripts/bench/scale_report.py docs      # writes the tables of docs/sizing.md

A run's name is its algorithm, its actors and its hosts, and then any further settings.
"""

import argparse
import contextlib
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
from scale_cases import BATCH, CASES, RATE, ROLLOUT, Case, Cost, Link, Result

import asyncrl
from asyncrl.launch.readings import Reading
from asyncrl.launch.viewer import Viewer
from asyncrl.runs.folder import LIVE, WATCH

HERE = Path(__file__).resolve().parent
PATIENCE = 300
"""The seconds that a run may take to start, or to train on its next batches."""
SETTLING = 0.3 * BATCH / RATE
"""So long after a batch, the hosts have its weights and the next update has yet to begin."""
MANY = re.compile(r"(actor|relay|lease|launcher|forkserver)-")
"""The kinds of process of which only the busiest is kept."""


class Thread(NamedTuple):
    name: str
    seconds: float


class Clocks(NamedTuple):
    """The CPU time of a run just after a batch."""

    steps: int
    training_seconds: float
    threads: dict[int, dict[int, Thread]]
    """By the id of the process, and then by that of the thread."""
    machine_seconds: float


class Counters(NamedTuple):
    """The bytes of a run, as its parts and its hosts' interfaces have counted them."""

    interfaces: list[Traffic]
    parts: dict[str, Reading]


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

    def after(self, batches: int) -> dict[str, float]:
        """Wait for so many more batches, each of which has a row of metrics, and give the last."""
        rows = len(self._rows()) + batches
        self._wait_until(lambda: len(self._rows()) >= rows)
        time.sleep(SETTLING)
        return msgspec.json.decode(self._rows()[-1])

    def clocks(self, row: dict[str, float]) -> Clocks:
        family = [psutil.Process(x.pid) for x in self.launchers]
        family += [child for x in family for child in x.children(recursive=True)]
        threads, cores = {x.pid: _threads(x.pid) for x in family}, psutil.cpu_times()
        busy = cores.user + cores.nice + cores.system + cores.irq + cores.softirq
        return Clocks(int(row["env_steps"]), row["seconds"], threads, busy)

    def counters(self) -> Counters:
        interfaces = [host.traffic() for host in self._hosts]
        (folder,) = (self._folder / "run" / LIVE).glob(f"*/{WATCH}")
        return Counters(interfaces, {x.name: x for x in Viewer(folder).read()})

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
                output = (self._folder / "output").read_text()[-4000:]
                raise RuntimeError(f"{self._case.name} has stalled or ended:\n{output}")
            time.sleep(0.05)

    def _stop(self) -> None:
        for launcher in self.launchers[:1]:  # The others end with it.
            launcher.send_signal(signal.SIGTERM)
        for launcher in self.launchers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(30)
            launcher.kill()


def measure(case: Case, seconds: float) -> Result:
    """The clocks are read between the counters, because asking for counters costs CPU time."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name, make_hosts(case.hosts) as hosts:
        delayed = all(host.delay(0.5) for host in hosts)
        run = LiveRun(case, hosts, folder := Path(name))
        with run.running():
            run.after(max(case.actors * ROLLOUT // BATCH, 1))  # Every actor has sent a fragment.
            first = run.counters()
            start, warm_up = run.clocks(run.after(1)), time.monotonic() - began
            end = run.clocks(row := run.after(round(seconds * RATE / BATCH)))
            timed, last = time.monotonic() - began - warm_up, run.counters()
        if restarts := asyncrl.Run(folder / "run").summary["restarts"]:
            raise RuntimeError(f"{case.name} had {restarts} restarts, which spoil its figures.")
        weights = asyncrl.load(folder / "run", trust=True).model.state_dict().values()
    names = {x.pid: f"launcher-{i}" for i, x in enumerate(run.launchers)}
    names |= {x.pid: name for name, x in last.parts.items()}
    costs = {names.get(pid, f"forkserver-{pid}"): _cost(pid, start, end) for pid in end.threads}
    _add_bytes(costs, first, last)
    steps, cpu = end.steps - start.steps, sum(x.cpu for x in costs.values())
    return Result(
        machine=shell.machine(),
        load=max(end.machine_seconds - start.machine_seconds - cpu * steps / 1e6, 0) / timed,
        delayed=delayed,
        warm_up=warm_up,
        seconds=timed,
        steps_per_second=steps / (end.training_seconds - start.training_seconds),
        return_mean=row["return_mean"],
        model_bytes=sum(x.nbytes for x in weights),
        cpu=cpu,
        costs=_busiest_of_each_kind(costs),
        links=_links(hosts, first, last),
    )


def _threads(pid: int) -> dict[int, Thread]:
    """The scheduler counts nanoseconds, where psutil would give hundredths of a second."""
    found = {}
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            seconds = int((task / "schedstat").read_text().split()[0]) / 1e9
            found[int(task.name)] = Thread((task / "comm").read_text(), seconds)
    return found


def _cost(pid: int, start: Clocks, end: Clocks) -> Cost:
    before, threads = start.threads.get(pid, {}), end.threads[pid]
    used = {
        key: (x.seconds - before.get(key, Thread("", 0)).seconds) * 1e6 / (end.steps - start.steps)
        for key, x in threads.items()
    }
    cpu, event_loop = sum(used.values()), used.pop(pid, 0)
    network = sum(used.pop(key) for key, x in threads.items() if x.name.startswith("ZMQ"))
    return Cost(cpu, event_loop, network, work=max(used.values(), default=0))


def _add_bytes(costs: dict[str, Cost], first: Counters, last: Counters) -> None:
    steps = _learner_gain("steps", first, last)
    for name, reading in last.parts.items():
        before, after, cost = first.parts[name].figures, reading.figures, costs[name]
        if not (before and after and reading.usage):
            raise RuntimeError(f"{name} did not give its figures. Is the machine overloaded?")
        cost.received = (after.received_bytes - before.received_bytes) / steps
        cost.sent = (after.sent_bytes - before.sent_bytes) / steps
        cost.megabytes = reading.usage.memory_bytes / 1e6


def _links(hosts: list[Host], first: Counters, last: Counters) -> list[Link]:
    versions, relayed = _learner_gain("version", first, last), {}
    for name, x in last.parts.items():
        if name.startswith("relay-"):
            relayed[x.host] = x.figures.received_bytes - first.parts[name].figures.received_bytes
    return [
        Link(
            received=(after.received - before.received) / versions,
            sent=(after.sent - before.sent) / versions,
            relayed=relayed.get(host.name, 0) / versions,
        )
        for host, before, after in zip(hosts, first.interfaces, last.interfaces, strict=True)
    ]


def _learner_gain(figure: str, first: Counters, last: Counters) -> float:
    before, after = (x.parts["learner"].figures.own[figure] for x in (first, last))
    return after - before


def _busiest_of_each_kind(costs: dict[str, Cost]) -> dict[str, Cost]:
    busiest: dict[str, Cost] = {}
    for name, cost in sorted(costs.items(), key=lambda item: -item[1].cpu):
        busiest.setdefault(kind[1] if (kind := MANY.match(name)) else name, cost)
    return busiest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--seconds", type=float, default=12, help="how long each run is timed")
    parser.add_argument("--to", type=Path, default=HERE.parents[1] / "docs/sizing.json")
    arguments = parser.parse_args()
    if arguments.seconds < BATCH / RATE:
        parser.error(f"--seconds must cover a batch, which takes {BATCH / RATE:g} s.")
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
            print(f"{case.name}: {rate:.0%} of the ideal rate. It took {seconds:.0f} s.", flush=True)


if __name__ == "__main__":
    main()

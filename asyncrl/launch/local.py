"""One process per part on this machine, supervised until the last has gone."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cloudpickle

from asyncrl.errors import ConfigError, PartFailed
from asyncrl.launch.child import Brief
from asyncrl.launch.forkserver import Forkserver, kill_group
from asyncrl.launch.launcher import FAILURE_GRACE, STOP_GRACE, TICK, Interrupt, Job
from asyncrl.launch.output import Output
from asyncrl.launch.part import Part, stop_order

_LONGEST_TEMP_DIR = 60
"""Leaves room for our folder and file names in a socket's path."""


class LocalLauncher:
    """Starts importing `preload` at once, beside whatever its owner does before `run`."""

    def __init__(self, preload: Sequence[str] = ()) -> None:
        fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_DIR
        self._folder = tempfile.mkdtemp(prefix="asyncrl-", dir=None if fits else "/tmp")
        if "torch" in sys.modules:
            preload = ["torch", *preload]
        self._forkserver = Forkserver(preload, self._folder)

    def run(self, job: Job) -> dict[str, Any]:
        pickles = {part.name: _pickle(part) for part in job.parts}
        with (
            Interrupt() as interrupt,
            tempfile.TemporaryDirectory(prefix="", dir=self._folder) as sockets,
            contextlib.closing(_Supervisor(self._forkserver, job)) as supervisor,
        ):
            surroundings = Path(sockets), list(sys.path), Path.cwd(), dict(os.environ)
            for name, pickled in pickles.items():
                supervisor.start(Brief(name, pickled, *surroundings))
            return supervisor.run(interrupt)

    def close(self) -> None:
        self._forkserver.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _pickle(part: Part) -> bytes:
    try:
        return cloudpickle.dumps(part)
    except Exception as error:
        raise ConfigError(
            f"{part.name} cannot be sent to its process: {error}. "
            "Create open files, locks and connections in its constructor, not outside it."
        ) from None


class _Child:
    """What the supervisor knows of one process."""

    def __init__(self, brief: Brief, forkserver: Forkserver, logs: Path | None) -> None:
        self.brief = brief
        self.control, their_control = Pipe()
        read, write = os.pipe()
        self.output = Output(read, logs and logs / f"{brief.name}.log")
        with their_control, contextlib.suppress(ConnectionError):
            forkserver.fork(brief.name, their_control.fileno(), write)
        os.close(write)
        self.pid: int | None = None
        self.working = self.alive = True
        self.abandoned = False

    def order(self, order: object) -> None:
        if self.pid:
            with contextlib.suppress(OSError):
                self.control.send(order)


class _Supervisor:
    def __init__(self, forkserver: Forkserver, job: Job) -> None:
        self._forkserver, self._job = forkserver, job
        self._children: dict[str, _Child] = {}
        self._results: dict[str, Any] = {}
        self._failures: list[tuple[bool, str]] = []
        self._exiting = False

    def start(self, brief: Brief) -> None:
        self._children[brief.name] = _Child(brief, self._forkserver, self._job.logs)

    def run(self, interrupt: Interrupt) -> dict[str, Any]:
        children = self._children.values()
        try:
            self._wait(lambda: all(child.pid or not child.alive for child in children))
            self._wait(
                lambda: (
                    bool(self._failures)
                    or interrupt.requested
                    or self._job.leads <= self._results.keys()
                )
            )
        except Exception:
            self._job.on_tick = lambda: None  # Such as a closed pipe: the parts can still save.
            self._stop()
            raise
        self._stop()
        if self._failures:
            # A part that only lost its peer is not the cause, even if it spoke first.
            raise PartFailed(min(self._failures, key=lambda failure: failure[0])[1])
        return self._results

    def close(self) -> None:
        self._exiting = True
        self._job.on_tick = lambda: None
        self._kill()
        self._wait(lambda: not any(child.alive for child in self._children.values()), self._kill)
        for child in self._children.values():
            child.control.close()
            child.output.close()

    def _stop(self) -> None:
        for names in stop_order(self._job.parts, self._job.leads):
            stage = [self._children[name] for name in names]
            for child in stage:
                child.order("cancel")
            leads = bool(self._job.leads.intersection(names))
            self._wait_for_stage(stage, lambda child: child.working, patient=leads)
        self._exiting = True
        for child in self._children.values():
            child.order("exit")
        self._wait_for_stage(list(self._children.values()), lambda child: child.alive)

    def _wait_for_stage(
        self, stage: list[_Child], busy: Callable[[_Child], bool], patient: bool = False
    ) -> None:
        began = time.monotonic()

        def over() -> bool:
            grace = STOP_GRACE if patient and not self._failures else FAILURE_GRACE
            return not any(map(busy, stage)) or time.monotonic() > began + grace

        self._wait(over)
        for child in filter(busy, stage):
            self._abandon(child)

    def _abandon(self, child: _Child) -> None:
        child.working, child.abandoned = False, True
        if child.alive and child.pid:
            if not self._failures and not self._exiting:
                print(f"{child.brief.name} did not stop in time and was killed.", file=sys.stderr)
            kill_group(child.pid)

    def _kill(self) -> None:
        for child in self._children.values():
            self._abandon(child)

    def _wait(self, over: Callable[[], bool], each_turn: Callable[[], None] | None = None) -> None:
        while not over():
            events = self._forkserver.events
            sources: dict[Any, Callable[[], None]] = {}
            for child in self._children.values():
                if child.output.open:
                    sources[child.output] = child.output.relay
                if not child.control.closed:
                    sources[child.control] = lambda child=child: self._hear(child)  # type: ignore[misc]
            sources[events] = self._hear_forkserver
            for source in wait(list(sources), TICK):
                sources[source]()
            (each_turn or self._job.on_tick)()

    def _hear(self, child: _Child) -> None:
        try:
            while not child.control.closed and child.control.poll():
                kind, value = child.control.recv()
                child.working = False
                if kind == "done":
                    self._results[child.brief.name] = value
                elif kind == "failed":
                    message, secondary = value
                    self._failures.append((secondary, message))
        except (EOFError, OSError):
            child.control.close()

    def _hear_forkserver(self) -> None:
        try:
            kind, name, value = self._forkserver.events.recv()
        except (EOFError, OSError):
            self._failures.append((False, "The forkserver that starts the processes died."))
            self._kill()
            for child in self._children.values():
                child.alive = False
            return
        child = self._children[name]
        if kind == "forked":
            child.pid = value
            child.order(child.brief)
            return
        self._hear(child)
        child.output.relay()
        child.working = child.alive = False
        if not (self._exiting or child.abandoned):
            self._failures.append((False, _obituary(name, value, child.output)))


def _obituary(name: str, code: int, output: Output) -> str:
    if code >= 0:
        message = f"{name} exited with code {code}."
    else:
        message = f"{name} was killed by signal {-code} ({signal.strsignal(-code)})."
        if -code == signal.SIGKILL:
            message += " If nobody killed it, the machine may have run out of memory."
    if output.last_lines:
        message += " Its last output:\n" + "\n".join(output.last_lines)
    return message

"""Watches the processes of one job on this machine: their reports, exits and silence."""

import contextlib
import dataclasses
import functools
import os
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from multiprocessing import Pipe

import cloudpickle
import psutil

from asyncrl.errors import ConfigError, PartFailed
from asyncrl.launch.child import PartSpec
from asyncrl.launch.forkserver import Forkserver, Request, kill_group
from asyncrl.launch.launcher import (
    FAILURE_GRACE,
    STOP_GRACE,
    TICK,
    Failure,
    Interrupt,
    Job,
    Outcome,
    silence_limit,
)
from asyncrl.launch.output import Output
from asyncrl.launch.part import Part, stop_order
from asyncrl.launch.probe import Question
from asyncrl.launch.responder import Responder

_CAUSE_SECONDS = 1.5
"""How long a part that lost a peer waits for that peer's own failure to explain it."""
_MOST_UNREAD = 8
"""A part that reads no questions gets no more than this, or its pipe would fill and block."""


def pickled(part: Part) -> bytes:
    try:
        return cloudpickle.dumps(part)
    except Exception as error:
        raise ConfigError(
            f"{part.name} cannot be sent to its process: {error}. "
            "Create open files, locks and connections in its constructor, not outside it."
        ) from None


class _Child:
    """What the supervisor knows of one process."""

    def __init__(self, spec: PartSpec, forkserver: Forkserver, job: Job) -> None:
        self.spec = spec
        self.control, their_control = Pipe()
        read, write = os.pipe()
        self.output = Output(read, log := job.logs and job.logs / f"{spec.name}.log")
        lead_seconds = job.orphan_seconds * (spec.name in job.leads)
        request = Request(spec.name, log, lead_seconds, job.preload)
        with their_control, contextlib.suppress(ConnectionError):
            forkserver.fork(request, [their_control.fileno(), write], [self.control.fileno(), read])
        os.close(write)
        self.pid: int | None = None
        self.working = self.alive = self.excused = True
        self.abandoned = False
        self.silence = 0.0
        self.unread = 0
        """The questions that it has yet to read."""
        self.lost: tuple[float, str] | None = None
        """When it said that it had lost a peer, and its message."""
        self.successor: Part | None = None

    def order(self, order: object) -> None:
        if self.pid:
            with contextlib.suppress(OSError):
                self.control.send(order)

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def close(self) -> None:
        self.control.close()
        self.output.close()


class Supervisor:
    def __init__(self, forkserver: Forkserver, job: Job) -> None:
        self._forkserver, self._job = forkserver, job
        self._children: dict[str, _Child] = {}
        self._outcome = job.outcome = Outcome()
        self._stopping = self._exiting = False
        self._looked = time.monotonic()
        self._questions: deque[Question] = deque()
        self.responder = Responder(self._pids, self._questions.append)

    def start(self, spec: PartSpec) -> None:
        self._children[spec.name] = _Child(spec, self._forkserver, self._job)

    def run(self, interrupt: Interrupt) -> dict[str, object]:
        job = self._job

        def over() -> bool:
            done = job.leads and job.leads <= self._outcome.results.keys()
            return bool(self._outcome.failure or interrupt.requested or done or job.is_over())

        try:
            self._wait(over)
        except Exception as error:
            job.on_tick = lambda: None  # Such as a closed pipe: the parts can still save.
            if isinstance(error, PartFailed):  # The leads may be waiting for another node's part.
                self._outcome.add_failure(Failure.RAISED, error)
            self._stop()
            raise
        self._stop()
        if self._outcome.failure:
            raise self._outcome.failure
        return self._outcome.results

    def close(self) -> None:
        self._stopping = self._exiting = True
        self._job.on_tick = lambda: None
        self._kill()
        self._wait(lambda: not any(child.alive for child in self._children.values()), self._kill)
        for child in self._children.values():
            child.close()

    def _pids(self) -> dict[str, int | None]:
        return {name: child.pid for name, child in self._children.copy().items()}

    def _pass_on_questions(self) -> None:
        while self._questions:
            question = self._questions.popleft()
            for child in self._children.values():
                if child.pid and child.unread < _MOST_UNREAD:
                    child.unread += 1
                    child.order(question)

    def _stop(self) -> None:
        self._stopping = True
        self._wait(lambda: all(x.pid or not x.alive for x in self._children.values()))
        leads, others = stop_order(self._job.parts, self._job.leads)
        self._stop_stage(leads, "cancel", lambda child: child.working, STOP_GRACE)
        self._job.on_end()
        self._wait_at_most(STOP_GRACE, self._job.may_stop)
        self._stop_stage(others, "cancel", lambda child: child.working, FAILURE_GRACE)
        self._exiting = True
        self._stop_stage(leads + others, "exit", lambda child: child.alive, FAILURE_GRACE)

    def _wait_at_most(self, seconds: float, over: Callable[[], bool]) -> None:
        """A failure, before or during the wait, shortens it to `FAILURE_GRACE`."""
        began = time.monotonic()

        def is_late() -> bool:
            return time.monotonic() > began + (FAILURE_GRACE if self._outcome.failure else seconds)

        self._wait(lambda: over() or is_late())

    def _stop_stage(
        self, names: list[str], order: str, busy: Callable[[_Child], bool], seconds: float
    ) -> None:
        stage = [self._children[name] for name in names]
        for child in stage:
            child.order(order)
        self._wait_at_most(seconds, lambda: not any(map(busy, stage)))
        for child in filter(busy, stage):
            if child.alive and not self._outcome.failure and not self._exiting:
                print(f"{child.spec.name} did not stop in time and was killed.", file=sys.stderr)
            self._abandon(child)

    def _abandon(self, child: _Child) -> None:
        child.working, child.abandoned = False, True
        if child.alive and child.pid:
            kill_group(child.pid)

    def _kill(self) -> None:
        for child in self._children.values():
            self._abandon(child)

    def _wait(self, over: Callable[[], bool], each_turn: Callable[[], None] | None = None) -> None:
        while not over():
            sources: dict[int, Callable[[], None]] = {}
            for child in self._children.values():
                if child.output.open:
                    sources[child.output.fileno()] = child.output.relay
                if not child.control.closed:
                    sources[child.control.fileno()] = functools.partial(self._hear, child)
            sources[self._forkserver.events.fileno()] = self._hear_forkserver
            poller = select.poll()  # A selector takes milliseconds to make for hundreds of parts.
            for source in sources:
                poller.register(source, select.POLLIN)
            ready = dict(poller.poll(TICK * 1000))
            for source, read in sources.items():
                if source in ready:
                    read()
            self._look()
            self._pass_on_questions()
            (each_turn or self._job.on_tick)()

    def _look(self) -> None:
        """Act on whatever has become due by the passing of time."""
        before, self._looked = self._looked, time.monotonic()
        limit = silence_limit(self._job.timeout)
        for name, child in list(self._children.items()):
            if child.successor and not (child.alive or self._stopping):
                child.close()
                self.start(dataclasses.replace(child.spec, part=pickled(child.successor)))
            elif child.abandoned or not (child.alive and child.pid):
                continue
            elif child.lost:
                if self._looked > child.lost[0] + _CAUSE_SECONDS:
                    self._fault(child, Failure.LOST, child.lost[1])
            elif limit and (not child.excused or child.is_stopped()):
                # Capped, so that a machine that was suspended wakes to no fault.
                child.silence += min(self._looked - before, 0.5)
                if child.silence > limit:
                    state = "stopped" if child.is_stopped() else "stuck"
                    self._fault(
                        child,
                        Failure.DIED,
                        f"{name} is {state}: it has been silent for {limit:g} s. "
                        "If it is only slow, raise faults.timeout.",
                    )

    def _hear(self, child: _Child) -> None:
        try:
            while not child.control.closed and child.control.poll():
                kind, value = child.control.recv()
                if kind == "beat":
                    child.silence, child.excused = 0.0, value
                    continue
                if kind == "reply":
                    if value.place:
                        child.unread -= 1
                    self.responder.hear(child.spec.name, value)
                    continue
                child.working = False
                if kind == "done":
                    self._outcome.results[child.spec.name] = value
                elif kind == "failed" and value[0] is Failure.LOST and not self._stopping:
                    child.lost = child.lost or (time.monotonic(), value[1])
                elif kind == "failed":
                    self._fault(child, *value)
        except (EOFError, OSError):
            child.control.close()

    def _fault(self, child: _Child, kind: Failure, message: str) -> None:
        name = child.spec.name
        if child.abandoned:
            return
        if kind is Failure.RAISED:
            self._outcome.add_failure(kind, PartFailed(message))
            return
        if not self._stopping:
            try:
                if not self._outcome.failure:
                    child.successor = self._job.recover(name, message)
            except PartFailed as error:
                self._outcome.add_failure(kind, error)
        elif name in self._job.leads and name not in self._outcome.results:
            self._outcome.add_failure(Failure.LOST, PartFailed(message))
        self._abandon(child)

    def _hear_forkserver(self) -> None:
        try:
            kind, name, value = self._forkserver.events.recv()
        except (EOFError, OSError):
            died = PartFailed("The forkserver that starts the processes died.")
            self._outcome.add_failure(Failure.RAISED, died)
            self._kill()
            for child in self._children.values():
                child.alive = False
            return
        child = self._children[name]
        if kind == "forked":
            child.pid = value
            child.order(child.spec)
            return
        self._hear(child)
        child.output.relay()
        child.working = child.alive = False
        if not self._exiting:
            self._fault(child, Failure.DIED, _obituary(name, value, child.output))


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

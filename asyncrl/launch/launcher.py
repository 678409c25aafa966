"""What every launcher does, and the request to stop that Ctrl-C makes."""

import enum
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from asyncrl.errors import PartFailed
from asyncrl.launch.network import Network
from asyncrl.launch.part import Part
from asyncrl.launch.signals import STOP_SIGNALS, in_forks

TICK = 0.05
"""Seconds between a launcher's looks at `Interrupt` and its calls to `Job.on_tick`."""

FAILURE_GRACE = 4.0
"""Seconds that each stage of stopping may take after a failure."""

ORPHAN_GRACE = 6.0
"""Seconds that each stage of stopping may take after the launcher has been killed."""

STOP_GRACE = 120.0
"""Seconds that the leads get after an ordinary end or Ctrl-C, to write a large checkpoint."""


def silence_limit(timeout: float | None) -> float | None:
    """A little more than `timeout`, so that a stuck part can first report where it is stuck."""
    return timeout and 1.2 * timeout + 2


def _give_up(name: str, message: str) -> Part:
    raise PartFailed(message)


class Failure(enum.IntEnum):
    """The ways in which a part fails. An earlier one says more about the cause."""

    RAISED = 0
    """A mistake in the code, which a new process would repeat."""
    DIED = 1
    LOST = 2
    """The part lost another part that it needs."""


@dataclass
class Outcome:
    """What the parts of a job have returned so far, and the failure that best explains its end."""

    results: dict[str, object] = field(default_factory=dict)
    failure: PartFailed | None = None
    kind: Failure = Failure.LOST

    def add_failure(self, kind: Failure, failure: PartFailed) -> None:
        """A part that only lost its peer is not the cause, even if it spoke first."""
        if not self.failure or kind < self.kind:
            self.kind, self.failure = kind, failure


@dataclass
class Job:
    """The parts that a launcher runs, and how it supervises them."""

    parts: list[Part]
    leads: set[str]
    """The job is over when these parts have returned."""
    logs: Path | None = None
    """A folder for a copy of what each process prints."""
    watch: Path | None = None
    """A folder through which others can ask how the parts are doing. See readings.py."""
    on_tick: Callable[[], None] = lambda: None
    recover: Callable[[str, str], Part] = _give_up
    """Given a dead part's name and what happened, it gives a replacement or raises `PartFailed`."""
    timeout: float | None = None
    """A part that is silent for so many seconds counts as dead."""
    orphan_seconds: float = ORPHAN_GRACE
    """How long the leads may take to stop if the launcher is killed."""
    spins: bool = False
    """Whether torch's idle threads spin for a few milliseconds before they sleep."""
    preload: Sequence[str] = ()
    """Modules that several parts need. They are imported once, and the parts share the memory."""
    transport: str = "zeromq"
    network: Network | None = None
    """How the parts reach each other if other machines take part."""
    is_over: Callable[[], bool] = lambda: False
    on_end: Callable[[], None] = lambda: None
    """Called once the leads have stopped, and before the other parts do."""
    may_stop: Callable[[], bool] = lambda: True
    """The other parts then wait for this, since leads on other machines may still call them."""
    outcome: Outcome = field(default_factory=Outcome)
    """The local launcher keeps this up to date, so that `on_tick` can share it between machines."""


class Launcher(Protocol):
    def run(self, job: Job) -> dict[str, Any]:
        """The result of each lead. Raises PartFailed or KeyboardInterrupt, with nothing left."""
        ...

    def close(self) -> None: ...


class Interrupt:
    """Turns a signal to stop into `requested`, and a Ctrl-C after that into an exception.

    Nested Interrupts share the outermost one's request, so no signal is missed between two jobs.
    """

    _outermost: ClassVar["Interrupt | None"] = None

    def __init__(self, signals: Sequence[int] = STOP_SIGNALS) -> None:
        self.requested = False
        self.heard: set[int] = set()
        self._signals = signals
        self._previous: dict[int, Any] = {}
        self._shared = self

    @classmethod
    def pending(cls) -> bool:
        return bool(cls._outermost and cls._outermost.requested)

    def __enter__(self) -> "Interrupt":
        if threading.current_thread() is threading.main_thread():
            self._shared = Interrupt._outermost = Interrupt._outermost or self
            for number in self._signals if self._shared is self else ():
                self._previous[number] = signal.signal(number, self._handle) or signal.SIG_DFL
            in_forks.update(self._previous)
        return self._shared

    def __exit__(self, kind: object, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
            in_forks.pop(number, None)
        if Interrupt._outermost is self:
            Interrupt._outermost = None
        if self._shared.requested and kind is None:
            raise KeyboardInterrupt

    def _handle(self, number: int, *_: object) -> None:
        if self.requested and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.requested = True
        self.heard.add(number)

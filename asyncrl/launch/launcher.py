"""What every launcher does, and the request to stop that Ctrl-C makes."""

import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from asyncrl.launch.part import Part

TICK = 0.05
"""Seconds between a launcher's looks at `Interrupt` and its calls to `Job.on_tick`."""

FAILURE_GRACE = 4.0
"""Seconds that each stage of stopping may take after a failure."""

STOP_GRACE = 120.0
"""The same after an ordinary end or Ctrl-C, when a large checkpoint may be on its way."""


@dataclass
class Job:
    parts: list[Part]
    leads: set[str]
    """The job is over when these parts have returned."""
    logs: Path | None = None
    """A folder for a copy of what each process prints."""
    on_tick: Callable[[], None] = lambda: None


class Launcher(Protocol):
    def run(self, job: Job) -> dict[str, Any]:
        """The result of each lead. Raises PartFailed or KeyboardInterrupt, with nothing left."""
        ...

    def close(self) -> None: ...


class Interrupt:
    """Turns the first SIGINT or SIGTERM into `requested`, and the second into an exception."""

    def __init__(self) -> None:
        self.requested = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interrupt":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if self.requested and kind is None:
            raise KeyboardInterrupt

    def _handle(self, *_: object) -> None:
        if self.requested:
            raise KeyboardInterrupt
        self.requested = True

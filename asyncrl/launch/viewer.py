"""A watcher's side of a job's `watch` folder: it posts a request, and gathers the answers."""

import contextlib
import errno
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import msgspec

from asyncrl.launch import readings
from asyncrl.launch.readings import Answer, Reading, Request, Roll, Window

_POLL_SECONDS = 0.05
_PATIENCE = readings.PATIENCE + 4
"""The seconds that a launcher gets to answer."""
_SHORT_PATIENCE = 1.0
"""The same for a launcher that did not answer the last time, if others have answered."""
_NOTICE_SECONDS = 3 * readings.LOOK_SECONDS
"""A trace starts this long after its request, so that every launcher has seen the request."""
_MOST_SPANS = 500_000
"""The spans of a whole trace. They make a file of about 50 MB."""


class Viewer:
    """Its methods give a reading for each part, or no readings if the job has gone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unreachable: set[str] = set()

    def read(self) -> list[Reading]:
        with _unless_gone():
            return self._ask(Request(), 0)
        return []

    def trace(self, seconds: float) -> tuple[list[Reading], Window]:
        """The readings have the spans of the window."""
        window = Window(0, 0, 0)
        with _unless_gone():
            parts = len(self.read())  # This also has each launcher compare its clock beforehand.
            (clock := self.folder / uuid.uuid4().hex).touch()
            start = readings.clock_offset(clock) + time.perf_counter() + _NOTICE_SECONDS
            clock.unlink()
            window = Window(start, start + seconds, _MOST_SPANS // max(parts, 1))
            return self._ask(Request(window), _NOTICE_SECONDS + seconds), window
        return [], window

    def _ask(self, request: Request, seconds: float) -> list[Reading]:
        name, rolls = uuid.uuid4().hex, self._rolls()
        files = {x: self.folder / f"{name}-{x}.answer" for x in rolls}
        readings.write(path := self.folder / f"{name}.request", request)
        try:
            answered = self._wait(files, seconds)
            answers = [msgspec.msgpack.decode(files[x].read_bytes(), type=Answer) for x in answered]
        finally:
            for file in (path, *self.folder.glob(f"{name}-*")):
                with contextlib.suppress(OSError):
                    file.unlink()
        self._unreachable = (rolls.keys() & self._rolls().keys()) - answered
        lost = (rolls[launcher] for launcher in self._unreachable)
        found = {x: Reading(x, roll.host, "unreachable") for roll in lost for x in roll.parts}
        # A launcher that was killed leaves its roll, and another may have its parts by now.
        found |= {reading.name: reading for answer in answers for reading in answer}
        return list(found.values())

    def _wait(self, files: dict[str, Path], seconds: float) -> set[str]:
        """The launchers that have answered in time."""
        began = time.monotonic() + seconds
        while True:
            # It lists the folder, because NFS may remember for a minute that a file was missing.
            there = set(self.folder.iterdir())
            answered = {launcher for launcher, file in files.items() if file in there}
            missing = files.keys() - answered
            expected = missing - self._unreachable or not answered
            waited = time.monotonic() - began
            if not missing or waited > (_PATIENCE if expected else _SHORT_PATIENCE):
                return answered
            time.sleep(_POLL_SECONDS)

    def _rolls(self) -> dict[str, Roll]:
        rolls = {}
        for path in self.folder.glob("*.roll"):
            with _unless_gone():
                rolls[path.stem] = msgspec.msgpack.decode(path.read_bytes(), type=Roll)
        return rolls


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    """Leave the block if a file has been removed, on this machine or on another."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise

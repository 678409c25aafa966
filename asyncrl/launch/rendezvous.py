"""How the machines of a job meet: through files in a shared folder that only its owner can enter.

One process is the host. It posts the work and a key, and keeps a heartbeat going. The other
machines run their parts until the meeting is over or the heartbeat stops, and report failures.
"""

import contextlib
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import cloudpickle

from asyncrl.errors import PartFailed, writing
from asyncrl.launch.launcher import Job
from asyncrl.rpc.curve import make_key

LOOK_SECONDS = 0.2
_SECONDS_PER_BEAT = 0.5


class Meeting:
    """The files of one job. Its heartbeat is in the parent folder, which outlasts a restart."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._names: set[str] = set()
        self._next_look = self._next_beat = 0.0

    def host(self, work: object, job: Job) -> None:
        """Post `work`. Each tick of `job` then beats, and raises what other machines report."""
        make_key(self.folder)
        self.post("path", sys.path)
        self.post("work", work)
        on_tick = job.on_tick

        def beat() -> None:
            on_tick()
            if time.monotonic() > self._next_beat and not self.has("over"):
                self._next_beat = time.monotonic() + _SECONDS_PER_BEAT
                heartbeat = f"{self.folder.name} {self._next_beat}"
                _replace(self.folder.parent / "heartbeat", heartbeat.encode())
                if failure := self.read("failure"):
                    raise failure

        job.on_tick, job.on_end = beat, self.end

    def attend(self, job: Job, silence: float | None) -> None:
        """Make `job` end with the meeting, or once the host has been silent for so many seconds."""
        last, changed, looked, over = None, time.monotonic(), 0.0, False

        def is_over() -> bool:
            nonlocal last, changed, looked, over
            if not over and time.monotonic() > looked + LOOK_SECONDS:
                looked = time.monotonic()
                if (heartbeat := read_heartbeat(self.folder.parent)) != last:
                    last, changed = heartbeat, looked
                over = self.has("over") or bool(silence and looked > changed + silence)
            return over

        job.is_over = is_over

    def work(self) -> Any:
        """What the host has posted, for which this process imports from where the host does."""
        sys.path[:0] = [entry for entry in self.read("path") or [] if entry not in sys.path]
        return self.read("work")

    def report(self, failure: PartFailed) -> None:
        """The first failure is kept, since it causes the later ones."""
        with contextlib.suppress(OSError):  # The folder is gone only if the job has ended.
            if not self.has("failure"):
                self.post("failure", failure)

    def end(self) -> None:
        with contextlib.suppress(OSError):
            if not self.has("over"):
                (self.folder / "over").touch()

    def post(self, name: str, value: object = None) -> None:
        _replace(self.folder / name, cloudpickle.dumps(value))
        self._next_look = 0.0

    def has(self, name: str) -> bool:
        """This lists the folder, because NFS may remember for a minute that a file was missing."""
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + LOOK_SECONDS
            try:
                self._names = {path.name for path in self.folder.iterdir()}
            except FileNotFoundError:
                self._names = {"over"}
        return name in self._names

    def read(self, name: str) -> Any:
        """What was posted under that name, or None."""
        with contextlib.suppress(FileNotFoundError):
            return cloudpickle.loads((self.folder / name).read_bytes()) if self.has(name) else None


def read_heartbeat(parent: Path) -> str | None:
    """The current meeting's name, and a number that keeps changing while its host lives."""
    try:
        return (parent / "heartbeat").read_text()
    except OSError:
        return None


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(uuid.uuid4().hex)
    with writing(path):
        partial.write_bytes(content)
    partial.replace(path)

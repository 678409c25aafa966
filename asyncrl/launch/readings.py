"""The files through which a watcher asks the launchers of a job how their parts are doing.

They lie in the job's `watch` folder, so a watcher needs no connection to the job's machines:

    A.roll              written once by each launcher, as a `Roll`
    B.request           written by a watcher, as a `Request`
    B-A.answer          written by launcher A for request B, as an `Answer`

Times in requests and answers are by the clock of the file system, which all machines share.
"""

import os
import uuid
from pathlib import Path
from time import perf_counter, sleep
from typing import Literal

import msgspec

from asyncrl.rpc.meter import Span

LOOK_SECONDS = 0.25
"""The time between a launcher's looks for requests."""

PATIENCE = 2.0
"""The seconds that a part's event loop gets to give its figures."""

_CLOCK_SECONDS, _LONGEST_TICK = 0.05, 1.1
"""How long clocks are compared, and how long if the file system's has yet to tick."""

State = Literal["running", "starting", "blocked", "stopped", "silent", "dead", "unreachable"]
"""A `blocked` part's event loop did not answer, though its process did. A `silent` part's process
did not answer either. An `unreachable` part's launcher did not answer."""


class Roll(msgspec.Struct):
    """The parts that one launcher runs."""

    host: str
    parts: list[str]


class Window(msgspec.Struct):
    """The time that a trace covers, and how many spans each part may keep."""

    start: float
    end: float
    most_spans: int


class Request(msgspec.Struct):
    trace: Window | None = None


class Figures(msgspec.Struct):
    """What a part says about itself. The counts are totals since its process started."""

    time: float
    calls: int
    calls_waiting: int
    busy_seconds: float
    sent_bytes: int
    received_bytes: int
    own: dict[str, float]
    notes: dict[str, str]
    spans: list[Span] = []
    """In a trace, they reach as far as `time`."""


class Usage(msgspec.Struct):
    """What the operating system says about a part's process and the processes that it started."""

    time: float
    cpu_seconds: float
    memory_bytes: int | None = None
    """The proportional set size, in which processes that share a page each count a share of it."""


class Reading(msgspec.Struct):
    name: str
    host: str
    state: State
    pid: int | None = None
    place: str | None = None
    """The line at which a blocked part is."""
    figures: Figures | None = None
    usage: Usage | None = None


Answer = list[Reading]


def write(path: Path, content: object) -> None:
    partial = path.with_name(uuid.uuid4().hex)
    partial.write_bytes(msgspec.msgpack.encode(content))
    partial.replace(path)


def clock_offset(path: Path) -> float:
    """What to add to `perf_counter` for the file system's time. It is found by touching `path`.

    A file system's clock moves in ticks, of up to a second, and its time takes a while to come
    back. So each try gives too little, and the best try is the first after a tick.
    """
    began, times, offsets = perf_counter(), set[float](), list[float]()
    while perf_counter() < began + (_CLOCK_SECONDS if len(times) > 1 else _LONGEST_TICK):
        os.utime(path)
        times.add(now := path.stat().st_mtime)
        offsets.append(now - perf_counter())
        sleep(0.0005)
    return max(offsets)

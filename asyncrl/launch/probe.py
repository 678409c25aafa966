"""Reads a part's meter, in the part's own process, when its launcher asks."""

import asyncio
import contextlib
import sys
import threading
import traceback
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import msgspec

from asyncrl.launch.readings import Figures, Window
from asyncrl.rpc import wire
from asyncrl.rpc.meter import Meter, Recording


class Question(NamedTuple):
    number: int
    trace: Window | None
    """Its times are by this machine's `perf_counter`."""


class Reply(NamedTuple):
    """A question gets two replies: first the `place`, and then the `figures`."""

    number: int
    place: str | None = None
    """The line at which the part's event loop was when the question came."""
    figures: bytes | None = None
    """Encoded, because pickling a trace's spans would hold up the part."""


class Probe:
    """Make it on the part's event loop, and call `ask` from another thread."""

    def __init__(self, meter: Meter, reply: Callable[[Reply], None]) -> None:
        self._meter, self._reply = meter, reply
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._trace = contextlib.ExitStack()

    def ask(self, question: Question) -> None:
        (frame,) = traceback.extract_stack(sys._current_frames()[self._thread], limit=1)
        self._reply(Reply(question.number, f"{frame.filename}:{frame.lineno}, in {frame.name}"))
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self._answer, question)

    def _answer(self, question: Question) -> None:
        if not (window := question.trace):
            return self._send(question.number)
        self._trace.close()  # A trace that is under way ends early, and says so.
        self._trace = trace = contextlib.ExitStack()
        recording = Recording(window.start, window.end, window.most_spans)
        trace.callback(self._send, question.number, recording)
        trace.enter_context(self._meter.tracing(recording))
        # The event loop's timers go by a coarser clock, and must not cut the trace short.
        self._loop.call_later(window.end - perf_counter() + 0.05, trace.close)

    def _send(self, number: int, recording: Recording | None = None) -> None:
        meter = self._meter
        figures = Figures(
            time=min(perf_counter(), recording.end) if recording else perf_counter(),
            calls=meter.calls,
            calls_waiting=meter.calls - meter.answered,
            busy_seconds=meter.busy_seconds(),
            sent_bytes=wire.traffic.sent,
            received_bytes=wire.traffic.received,
            own=meter.own_figures(),
            notes=meter.notes,
            spans=recording.spans if recording else [],
        )
        self._reply(Reply(number, figures=msgspec.msgpack.encode(figures)))

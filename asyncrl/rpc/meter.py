"""What a part counts about itself, for whoever watches its job.

A part adds its own figures and spans to the generic ones:

    meter.current().report(lambda: {"steps": self.steps})    # called only when somebody looks
    meter.current().span("stages", "update", began, ended)   # kept only during a trace

All times are those of `perf_counter`, which the processes of one machine share.
"""

import contextlib
import contextvars
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import TypeVar

import msgspec

T = TypeVar("T")

CALLS = "calls"
"""The track of the calls that a part answers. Only on this track may spans overlap."""
_THREAD = "thread"
_BRIEF = 50e-6
"""Spans that are shorter than this, and follow each other within it, are kept as one."""


class Span(msgspec.Struct, array_like=True, gc=False):
    """One piece of work, or `count` pieces of one kind."""

    track: str
    name: str
    began: float
    ended: float
    count: int = 1


class Recording:
    """Keeps the spans between two times. If it fills up, it moves its `end` to that moment."""

    def __init__(self, start: float, end: float, most_spans: int) -> None:
        self.start, self.end, self._most_spans = start, end, most_spans
        self.spans: list[Span] = []
        self._latest: dict[str, Span] = {}

    def add(self, track: str, name: str, began: float, ended: float, count: int = 1) -> None:
        if ended <= self.start or began >= self.end:
            return
        began, ended = max(began, self.start), min(ended, self.end)
        latest = self._latest.get(track)
        if latest and track != CALLS:
            if latest.name == name and ended - latest.ended < _BRIEF:
                latest.ended, latest.count = ended, latest.count + count
                return
            began = min(max(began, latest.ended), ended)
        self._latest[track] = span = Span(track, name, began, ended, count)
        self.spans.append(span)
        if len(self.spans) == self._most_spans:
            self.end = ended


Tracer = Callable[[Recording], contextlib.AbstractContextManager[None]]
"""Is entered for the length of each trace, to add spans that would cost too much at other times."""


class Meter:
    """The counts of one part. They only grow, so that a watcher can subtract two readings."""

    def __init__(self) -> None:
        self.part = ""
        """The part's name, which its replacement has too."""
        self.calls = self.answered = 0
        self.counts: Counter[str] = Counter()
        """Figures that the part keeps up to date itself, in place of using `report`."""
        self.notes: dict[str, str] = {}
        """Texts that go to the watcher with the figures."""
        self.tracers: list[Tracer] = []
        self._reporters: list[Callable[[], Mapping[str, float]]] = []
        self._recording: Recording | None = None
        self._work: tuple[float, float | None, str] = 0.0, None, ""
        """The seconds of finished work on the part's thread, and the start and the name of the
        work in hand. It is one value, since another thread reads it."""

    def adopt(self) -> None:
        """Be `current` in this thread or task, and in the tasks that it starts."""
        _current.set(self)

    def report(self, reporter: Callable[[], Mapping[str, float]]) -> None:
        """Have `reporter` called on the part's event loop for each reading."""
        self._reporters.append(reporter)

    def own_figures(self) -> dict[str, float]:
        figures: dict[str, float] = dict(self.counts)
        for reporter in self._reporters:
            figures.update(reporter())
        return {name: float(x) for name, x in figures.items()}

    def span(self, track: str, name: str, began: float, ended: float, count: int = 1) -> None:
        if recording := self._recording:
            recording.add(track, name, began, ended, count)

    def begin_answer(self, method: str) -> float:
        _method.set(method)
        return perf_counter()

    def end_answer(self, method: str, calls: int, began: float) -> None:
        self.answered += calls
        self.span(CALLS, method, began, perf_counter(), calls)

    def timed(self, function: Callable[..., T]) -> Callable[..., T]:
        """Wrap work for the part's thread. Its span has the name of the call that it serves."""
        name = _method.get() or getattr(function, "__name__", "work")

        def run(*args: object) -> T:
            seconds, began = self._work[0], perf_counter()
            self._work = seconds, began, name
            try:
                return function(*args)
            finally:
                ended = perf_counter()
                self._work = seconds + ended - began, None, ""
                self.span(_THREAD, name, began, ended)

        return run

    def busy_seconds(self) -> float:
        """How long the part's thread has worked, including the work in hand."""
        seconds, began, _ = self._work
        return seconds if began is None else seconds + perf_counter() - began

    @contextlib.contextmanager
    def tracing(self, recording: Recording) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for tracer in self.tracers:
                stack.enter_context(tracer(recording))
            self._recording = recording
            yield
        self._recording = None
        _, began, name = self._work
        if began is not None:
            recording.add(_THREAD, name, began, perf_counter())


_current: contextvars.ContextVar[Meter] = contextvars.ContextVar("meter")
_method = contextvars.ContextVar("method", default="")


def current() -> Meter:
    """The meter of the part that this code runs in. Outside a part, nobody reads the result."""
    return _current.get(None) or Meter()

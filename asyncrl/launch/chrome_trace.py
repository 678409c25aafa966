"""Writes the spans of a job's parts in Chrome's Trace Event Format, which Perfetto opens."""

import itertools
from collections.abc import Iterator, Sequence

import msgspec

from asyncrl.launch.readings import Reading, Window
from asyncrl.rpc.meter import CALLS, Span

Event = dict[str, object]


def encode(readings: Sequence[Reading], window: Window) -> bytes:
    """Each part is a process of the trace, and each of its tracks is a thread."""
    # Perfetto orders by these numbers, and no process may have the number of another's thread.
    numbers = itertools.count(1)
    events = [event for reading in readings for event in _events_of(reading, window, numbers)]
    return msgspec.json.encode({"traceEvents": events, "displayTimeUnit": "ms"})


def _events_of(reading: Reading, window: Window, numbers: Iterator[int]) -> Iterator[Event]:
    pid, figures = next(numbers), reading.figures
    yield _name("process_name", pid, pid, f"{reading.name} on {reading.host}")
    spans = list(figures.spans) if figures else []
    if not figures:
        what = reading.state + (f" at {reading.place}" if reading.place else "")
        spans.append(Span("not recorded", what, window.start, window.end))
    elif is_cut_short(reading, window):
        spans.append(Span("not recorded", "recording ended early", figures.time, window.end))
    tids = {track: next(numbers) for track in sorted({span.track for span in spans} - {CALLS})}
    for track, tid in tids.items():
        yield _name("thread_name", pid, tid, track)
    for span in spans:
        began, ended = (round((x - window.start) * 1e6) for x in (span.began, span.ended))
        event: Event = {"name": span.name, "pid": pid, "tid": tids.get(span.track, pid)}
        if span.count > 1:
            event["args"] = {"count": span.count}
        if span.track == CALLS:  # They overlap, which only asynchronous events may.
            event |= {"cat": CALLS, "name": f"call {span.name}", "id2": {"local": next(numbers)}}
            yield event | {"ph": "b", "ts": began}
            yield event | {"ph": "e", "ts": ended}
        else:
            yield event | {"ph": "X", "ts": began, "dur": ended - began}


def is_cut_short(reading: Reading, window: Window) -> bool:
    return bool(reading.figures and reading.figures.time < window.end - 0.001)


def _name(kind: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}

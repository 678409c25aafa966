"""A job that knows nothing of RL is watched through its folder."""

import asyncio
import concurrent.futures
import contextlib
import os
import time

import numpy as np
import pytest

import asyncrl
from asyncrl.launch import chrome_trace, readings
from asyncrl.launch.program import open_launcher
from asyncrl.launch.readings import Figures, Reading, Window
from asyncrl.launch.viewer import Viewer
from asyncrl.rpc import meter
from asyncrl.rpc.meter import Recording, Span
from tests.slowed import spans_of

SIZE = 100_000


class Sink(asyncrl.Remote):
    def __init__(self):
        meter.current().report(lambda: {"answer": 42})

    @asyncrl.remote
    def take(self, array):
        time.sleep(0.01)


async def pour(sink, done):
    while not done.exists():
        await sink.take(np.zeros(SIZE, np.uint8))
        await asyncio.sleep(0)


def watched(launcher, folder, watch):
    """What `watch` gives, which is called with a Viewer once the program has made a call."""
    program = asyncrl.Program()
    program.spawn("pour", pour, program.serve("sink", Sink), folder / "done")
    job = program.job()
    job.watch = folder / "watch"

    def watch_and_end():
        viewer, deadline = Viewer(job.watch), time.monotonic() + 120
        try:
            while not any(x.figures and x.figures.calls > 1 for x in viewer.read()):
                assert time.monotonic() < deadline
                time.sleep(0.05)
            return watch(viewer)
        finally:
            (folder / "done").touch()

    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        contextlib.closing(open_launcher(launcher)) as opened,
    ):
        result = pool.submit(watch_and_end)
        opened.run(job)
    assert not list(job.watch.iterdir())
    return result.result()


@pytest.mark.parametrize("launcher", ["inline", "local"])
def test_a_part_gives_generic_figures_its_own_and_its_spans(launcher, tmp_path):
    def watch(viewer):
        return viewer.read(), viewer.trace(0.5), viewer.read()

    (first, _), (traced, window), (sink, pourer) = watched(launcher, tmp_path, watch)
    assert (sink.state, sink.figures.own, pourer.figures.own) == ("running", {"answer": 42}, {})
    calls = sink.figures.calls - first.figures.calls
    received = sink.figures.received_bytes - first.figures.received_bytes
    assert received / SIZE == pytest.approx(calls, rel=0.01, abs=1.5) and calls > 1
    assert pourer.figures.sent_bytes > calls * SIZE > 100 * (sink.figures.calls_waiting + 1)
    assert sink.figures.busy_seconds - first.figures.busy_seconds >= 0.01 * (calls - 1)
    assert sink.usage.memory_bytes > 1e6 and not sink.figures.spans

    (path := tmp_path / "trace.json").write_bytes(chrome_trace.encode(traced, window))
    assert set(spans_of(path)) == {("sink", "thread", "take"), ("sink", "calls", "call take")}


def test_the_clock_of_a_file_system_is_found_though_it_keeps_whole_seconds(tmp_path, monkeypatch):
    (path := tmp_path / "file").touch()
    ahead, utime = 1234.567, os.utime
    monkeypatch.setattr(os, "utime", lambda x: utime(x, (0, int(time.perf_counter() + ahead))))
    offsets = (readings.clock_offset(path) for _ in range(20))  # A busy machine can miss a tick.
    assert any(ahead - 0.02 < offset <= ahead for offset in offsets)


def test_brief_spans_are_merged_and_a_full_recording_says_where_it_ends(tmp_path):
    recording = Recording(10, 20, most_spans=3)
    recording.add("work", "early", 1, 2)
    for i in range(100):
        recording.add("work", "step", 11 + i * 1e-5, 11 + (i + 0.5) * 1e-5)
    for began in (12, 13, 14):
        recording.add("work", "step", began, began + 0.5)
    merged = Span("work", "step", 11, 11 + 99.5 * 1e-5, count=100)
    assert recording.spans == [
        merged,
        Span("work", "step", 12, 12.5),
        Span("work", "step", 13, 13.5),
    ]

    figures = Figures(recording.end, 0, 0, 0, 0, 0, {}, {}, recording.spans)
    reading = Reading("part", "host", "running", figures=figures)
    (path := tmp_path / "trace.json").write_bytes(chrome_trace.encode([reading], Window(10, 20, 3)))
    assert spans_of(path)["part", "not recorded", "recording ended early"] == [(3.5e6, 10e6)]

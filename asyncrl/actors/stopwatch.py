"""Measures where the time of an actor's process goes, for the closing report and for watchers."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter

from asyncrl.rpc import meter
from asyncrl.rpc.meter import Recording

_WAITS = {"env": "env", "inference": "model server", "waiting": "learner"}
"""What Loops wait for in each stage, as a trace names it."""


class Stopwatch:
    """Blocking work adds its own seconds. Waits count only while every Loop is in one.

    That idle time is shared out by how many Loops wait for what. So a wait that other Loops fill
    with work costs nothing, and the stages never add up to more than the wall time.
    """

    def __init__(self, loops: int) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._loops = self._running = loops
        self._waiting: defaultdict[str, float] = defaultdict(float)
        self._began = self._since = perf_counter()

    def wait(self, stage: str, count: int = 1) -> None:
        """`count` Loops begin to wait for `stage`, or stop if it is negative."""
        if self._running <= 0:  # Below 0, some Loop waits for several policies at once.
            self._share_idle_time()
        self._waiting[stage] += count
        self._running -= count
        if self._running <= 0:
            self._since = perf_counter()

    def restart(self) -> None:
        self.seconds.clear()
        self._began = self._since = perf_counter()

    def read(self) -> dict[str, float]:
        """Seconds by stage. What no stage has claimed is the Loops' own code and their services."""
        if self._running <= 0:
            self._share_idle_time()
        rest = perf_counter() - self._began - sum(self.seconds.values())
        return {**self.seconds, "loop": max(rest, 0.0)}

    def show_to_watchers(self, figures: Callable[[], Mapping[str, float]]) -> None:
        """Give the stages and those other `figures` to the meter of the current part."""
        own = meter.current()
        own.report(lambda: {f"seconds/{stage}": x for stage, x in self.read().items()})
        own.report(figures)
        own.tracers.append(self._tracing)

    @contextlib.contextmanager
    def _tracing(self, recording: Recording) -> Iterator[None]:
        """Swap the totals for ones that record each change, so only a trace pays for spans."""
        waits = {stage: recording.start for stage, count in self._waiting.items() if count}

        def on_work(stage: str, before: float, after: float) -> None:
            if after > before:
                now = perf_counter()
                recording.add("work", stage, max(now - (after - before), self._since), now)

        def on_wait(stage: str, before: float, after: float) -> None:
            if after and not before:
                waits[stage] = perf_counter()
            elif before and not after:
                name = f"wait for {_WAITS[stage]}"
                recording.add(name, name, waits.pop(stage), perf_counter())

        self.seconds = _Observed(self.seconds, on_work)
        self._waiting = _Observed(self._waiting, on_wait)
        yield
        for stage in list(waits):
            on_wait(stage, 1, 0)
        self.seconds = defaultdict(float, self.seconds)
        self._waiting = defaultdict(float, self._waiting)

    def _share_idle_time(self) -> None:
        now, seconds = perf_counter(), self.seconds
        each = (now - self._since) / (self._loops - self._running)
        for stage, count in self._waiting.items():
            dict.__setitem__(seconds, stage, seconds[stage] + each * count)  # It is not work.
        self._since = now


class _Observed(defaultdict[str, float]):
    """Totals that call `on_change` with the key, the old value and the new value."""

    def __init__(
        self, totals: Mapping[str, float], on_change: Callable[[str, float, float], None]
    ) -> None:
        super().__init__(float, totals)
        self._on_change = on_change

    def __setitem__(self, key: str, value: float) -> None:
        self._on_change(key, self.get(key, 0.0), value)
        super().__setitem__(key, value)

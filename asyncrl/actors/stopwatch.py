"""Measures where the time of an actor's process goes, for the run's closing report."""

from collections import defaultdict
from time import perf_counter


class Stopwatch:
    """Blocking work adds its own seconds. Waits count only while every Loop is in one.

    That idle time is shared out by how many Loops wait for what. So a wait that other Loops fill
    with work costs nothing, and the stages never add up to more than the wall time.
    """

    def __init__(self, loops: int) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._loops = self._running = loops
        self._waiting: defaultdict[str, int] = defaultdict(int)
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

    def _share_idle_time(self) -> None:
        now = perf_counter()
        for stage, count in self._waiting.items():
            self.seconds[stage] += (now - self._since) * count / (self._loops - self._running)
        self._since = now

"""Which part of a run is timed. Peers import this too, so it needs only the standard library."""

from typing import Any

Curve = list[list[Any]]
"""`[steps trained on, clock, mean return or None]` after each update."""


class Window:
    """Opens once `warm_up` steps have been trained on, and is over `seconds` later.

    Compiling closes it, and the warm-up's steps are then counted afresh. Actors go on collecting
    while the learner compiles, and training on that backlog would pass for speed.
    """

    def __init__(self, warm_up: int, seconds: float | None) -> None:
        self.curve: Curve = []
        self.start: list[Any] | None = None
        """The point of the curve at which it opened."""
        self._warm_up, self._seconds = warm_up, seconds
        self._opens_at, self._compile_seconds = warm_up, 0.0

    def add(
        self, steps: int, clock: float, score: float | None, compile_seconds: float = 0.0
    ) -> None:
        """`compile_seconds` is the run's total so far. Points after the end are left out."""
        if self.over:
            return
        self.curve.append([steps, clock, score])
        if compile_seconds > self._compile_seconds:
            self._opens_at, self._compile_seconds = steps + self._warm_up, compile_seconds
            self.start = None
        elif not self.start and steps >= self._opens_at:
            self.start = self.curve[-1]

    @property
    def elapsed(self) -> float:
        return self.curve[-1][1] - self.start[1] if self.start else 0.0

    @property
    def over(self) -> bool:
        return self._seconds is not None and self.elapsed >= self._seconds

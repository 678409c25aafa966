"""Means of named numbers."""

from collections.abc import Mapping
from typing import Any


class Tally:
    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}

    def add(self, name: str, value: Any) -> None:
        entry = self._sums.get(name) or self._sums.setdefault(name, [0.0, 0])
        entry[0] += float(value.mean() if getattr(value, "ndim", 0) else value)
        entry[1] += 1

    def merge(self, sums: Mapping[str, list[float]], prefix: str = "") -> None:
        """Add what another tally's `take` gave."""
        for name, (total, count) in sums.items():
            entry = self._sums.setdefault(f"{prefix}{name}", [0.0, 0])
            entry[0] += total
            entry[1] += count

    def take(self) -> dict[str, list[float]]:
        """The sum and count of each name since the last time."""
        sums, self._sums = self._sums, {}
        return sums

    def take_means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.take().items()}

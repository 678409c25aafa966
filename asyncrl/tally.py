"""Collects named numbers, and gives their means."""

from collections.abc import Mapping
from typing import Any

Sums = dict[str, list[float]]
"""For each name, the sum of its values and their count."""


class Tally:
    def __init__(self) -> None:
        self._sums: Sums = {}

    def add(self, name: str, value: Any) -> None:
        """An array or a tensor counts as one value, its mean."""
        entry = self._sums.get(name) or self._sums.setdefault(name, [0.0, 0])
        entry[0] += float(value.mean() if getattr(value, "ndim", 0) else value)
        entry[1] += 1

    def merge(self, sums: Mapping[str, list[float]], prefix: str = "") -> None:
        """Add what another tally's `take` gave."""
        for name, (total, count) in sums.items():
            entry = self._sums.setdefault(f"{prefix}{name}", [0.0, 0])
            entry[0] += total
            entry[1] += count

    def take(self) -> Sums:
        """Give all that has been added, and start afresh."""
        sums, self._sums = self._sums, {}
        return sums

    def take_means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.take().items()}

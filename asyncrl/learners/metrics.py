"""What a Learner logs. The numbers stay on its device until the update is over."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.compute.transfers import download


class Row(NamedTuple):
    """What was logged during one optimiser step, or between two."""

    names: tuple[str, ...]
    values: Tensor | None
    """One for each name."""
    numbers: list[tuple[str, float]]
    """Those that were not given as tensors."""


class Metrics:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: list[tuple[str, Any]] = []
        self._sums: dict[tuple[str, ...], tuple[Any, int]] = {}
        self._numbers: list[tuple[str, float]] = []

    def log(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            value = value.detach().float()
            value = value.mean() if value.ndim else value
        elif not isinstance(value, int | float):
            value = np.mean(value) if np.size(value) else np.nan
        self._entries.append((name, value))

    def take_row(self) -> Row:
        """A compiled step ends with this, so that it has one small tensor to give back."""
        entries, self._entries, names, tensors, numbers = self._entries, [], [], [], []
        for name, value in entries:
            if isinstance(value, Tensor) and value.device.type == self._device.type:
                names.append(name)
                tensors.append(value)
            else:
                numbers.append((name, value))
        return Row(tuple(names), torch.stack(tensors) if tensors else None, numbers)

    def add(self, row: Row) -> None:
        self._numbers += row.numbers
        if row.values is not None:
            total, count = self._sums.get(row.names, (0.0, 0))
            self._sums[row.names] = row.values.double() + total, count + 1

    def flush(self) -> None:
        if self._entries:
            self.add(self.take_row())

    def means(self) -> dict[str, float]:
        """This waits for the device, once."""
        self.flush()
        totals = defaultdict[str, float](float)
        counts = defaultdict[str, int](int)
        sums = download(tuple(total for total, _ in self._sums.values()))
        for (names, (_, count)), values in zip(self._sums.items(), sums, strict=True):
            for name, value in zip(names, values.tolist(), strict=True):
                totals[name] += value
                counts[name] += count
        for name, number in self._numbers:
            totals[name] += float(number)
            counts[name] += 1
        return {name: total / counts[name] for name, total in totals.items()}

    def clear(self) -> None:
        self._entries, self._sums, self._numbers = [], {}, []

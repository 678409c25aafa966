"""Averages what `Learner.log` is given over an update, with no wait for a GPU until the end."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from asyncrl.compute.transfers import download
from asyncrl.data import Nest


class Row(NamedTuple):
    """What was logged during one optimiser step, or between two."""

    names: tuple[str, ...]
    values: Tensor | None
    """The logged tensors, stacked in the order of `names`."""
    numbers: list[tuple[str, float]]
    """The names and values that were not logged as tensors on the device."""


class Metrics:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: list[tuple[str, Nest]] = []
        self._sums: dict[tuple[str, ...], tuple[Tensor, int]] = {}
        self._numbers: list[tuple[str, float]] = []

    def log(self, name: str, value: Nest) -> None:
        if isinstance(value, Tensor):
            value = value.detach().float()
            value = value.mean() if value.ndim else value
        elif not isinstance(value, int | float):
            value = np.mean(value) if np.size(value) else np.nan
        self._entries.append((name, value))

    def take_row(self) -> Row:
        """Take what was logged. A compiled step ends with this, to return one small tensor."""
        entries, self._entries = self._entries, []
        names, tensors, numbers = [], [], []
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
        """The mean of each name since `clear`. This waits for the device once."""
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

"""Warns when learned Q-values leave the range that any return could reach. `TDLearner` logs the
`return_bounds` of each batch, and passes the metrics of each update to `ValueRange.check`."""

import math
import warnings

import torch
from torch import Tensor

from asyncrl.data import Batch

LOW, HIGH = "least possible return", "greatest possible return"
"""The names under which an update logs its `return_bounds`."""

_UPDATES_TO_WARN = 20
"""The updates in a row with such values. Early batches may lack a rare reward."""


def return_bounds(batch: Batch) -> tuple[Tensor, Tensor]:
    """The least and the greatest return of any chain of these transitions.

    A return is a weighted mean of its steps' `reward / (1 - discount)`, so it lies between them.
    """
    endless = batch.reward / (1 - batch.discount).clamp_min(1e-9)
    return torch.aminmax(endless)


class ValueRange:
    """The returns that one module's transitions so far allow."""

    def __init__(self, low: float = 0.0, high: float = 0.0) -> None:
        self.low, self.high = low, high
        self._bonus = 0.0
        self._outside = 0

    def check(self, metrics: dict[str, float], prefix: str, gamma: float) -> None:
        """Take the bounds out of an update's metrics, and look at its `q`."""
        self.low = min(self.low, metrics.pop(prefix + LOW, 0))
        self.high = max(self.high, metrics.pop(prefix + HIGH, 0))
        # A soft value also holds the entropy of the steps to come.
        bonus = metrics.get(f"{prefix}temperature", 0) * metrics.get(f"{prefix}entropy", 0)
        self._bonus = max(self._bonus, abs(bonus) / max(1 - gamma, 1e-9))
        value = metrics.get(f"{prefix}q", math.nan)
        nearest = min(max(value, self.low), self.high)
        margin = max(0.5, 0.5 * abs(nearest), 0.05 * (self.high - self.low)) + self._bonus
        if self._outside < _UPDATES_TO_WARN:
            self._outside = self._outside + 1 if abs(value - nearest) > margin else 0
            if self._outside == _UPDATES_TO_WARN:
                warnings.warn(
                    f"The values have run away: learner/{prefix}q is {value:.3g}, but the rewards "
                    f"so far allow no return outside {self.low:.3g} to {self.high:.3g}. Lower "
                    f"algo.gamma={gamma:g} or algo.lr, or move the target network more slowly.",
                    stacklevel=1,
                )

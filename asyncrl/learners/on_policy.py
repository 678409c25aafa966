"""What on-policy algorithms share: fragments, epochs of minibatches, and normalisation."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from asyncrl.data import Batch, length, take
from asyncrl.learners.learner import Learner
from asyncrl.learners.running_return import ScalingLearner
from asyncrl.settings import setting


class OnPolicyLearner(ScalingLearner):
    """`prepare` sees `[time, batch]`. `loss` sees shuffled rows of what `prepare` returned.

    With `sequences`, or a recurrent model, `loss` sees whole columns: `[time, fewer]`. Those can
    hold steps that are not `valid`, which `batch.mean(values)` leaves out.
    """

    @dataclass
    class Config(Learner.Config):
        rollout: int = setting(64, "Steps of one env in a fragment.", ge=1)
        max_lag: int = setting(1, "Batches between an action and its training, at most.", ge=0)
        epochs: int = setting(1, "Passes over each batch.", ge=1)
        minibatch_size: int = setting(256, "Steps per optimiser step, at most.", ge=1)
        normalize_reward: bool = setting(True, "Scale rewards so that returns are about 1.")

    sequences = False
    _in_earlier_epochs: frozenset[str | None] = frozenset()

    @property
    def last_epoch(self) -> bool:
        """Of the current module. For diagnostics, which cost a small model as much as its loss."""
        return self.module_id not in self._in_earlier_epochs

    @last_epoch.setter
    def last_epoch(self, last: bool) -> None:
        others = self._in_earlier_epochs - {self.module_id}
        self._in_earlier_epochs = others if last else others | {self.module_id}

    def values(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The model's value of each `obs` and of each `next_obs`, as `[time, batch]`."""
        rows = Batch({key: batch[key] for key in ("obs", "state") if key in batch})
        value = self._value(model, rows.map(lambda x: x.flatten(0, 1))).view_as(batch.reward)
        return value, self.next_values(model, batch, value)

    @torch.no_grad()
    def next_values(self, model: Any, batch: Batch, value: Tensor) -> Tensor:
        """The value of each `next_obs`. Most are the following step's `value`."""
        next_value = value.roll(-1, 0)
        ends = batch.terminated | batch.truncated
        ends[-1] = True
        rows = {key: batch[f"next_{key}"] for key in ("obs", "state") if key in batch}
        next_value[ends] = self._value(model, Batch(take(rows, ends)))
        return next_value

    def minibatches(self, model: Any, batch: Batch) -> Iterator[Batch]:
        size = math.ceil(self.config.minibatch_size * self._shares.get(self.module_id, 1)) or 1
        if self.sequences or model.state_size:
            axis, size = 1, max(size // len(batch.reward), 1)
            choices = torch.arange(batch.reward.shape[1], device=self.device)
        else:
            axis, batch = 0, batch.map(lambda x: x.flatten(0, 1))
            choices = torch.arange(len(batch.reward), device=self.device)
            choices = choices[batch.pop("valid", slice(None))]
        # Even sizes: a last minibatch of a few rows would be a step of pure noise.
        count = -(-len(choices) // size)
        for epoch in range(self.config.epochs if count else 0):
            self.last_epoch = epoch == self.config.epochs - 1
            order = choices[torch.randperm(len(choices), device=self.device)]
            shuffled = batch.map(functools.partial(_shuffled, axis, order, count))
            for i in range(count):
                yield shuffled.map(operator.itemgetter(i))

    def _value(self, model: Any, rows: Batch) -> Tensor:
        """In pieces, which with no gradients need about the memory of a minibatch."""
        size = 2 * max(self.config.minibatch_size, 256)
        starts = range(0, length(rows), size)
        with contextlib.nullcontext() if torch.is_grad_enabled() else _evaluating(model):
            return torch.cat([model.value(Batch(take(rows, slice(i, i + size)))) for i in starts])


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Targets must have no dropout, and must not move a batch norm's statistics."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        vars(module)["training"] = False
    try:
        yield
    finally:
        for module in training:
            vars(module)["training"] = True


def _shuffled(axis: int, order: Tensor, count: int, x: Tensor) -> list[Tensor]:
    return list(x.index_select(axis, order).tensor_split(count, axis))

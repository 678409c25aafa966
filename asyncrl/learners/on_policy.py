"""The base class of PPO, IMPALA and other on-policy algorithms, with their minibatches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from asyncrl.compute.transfers import on_host, true_rows, upload
from asyncrl.data import Batch, Nest, length, map_nest, take
from asyncrl.lazy import Deferred, LazyBatch
from asyncrl.learners.learner import Learner
from asyncrl.models import ActorCritic, Model
from asyncrl.models.modes import in_mode
from asyncrl.settings import setting

_MEASURED_ROWS = 512
_INPUTS = "obs", "state", "action_mask"

C = TypeVar("C", bound="OnPolicyLearner.Config", default="OnPolicyLearner.Config")
M = TypeVar("M", bound=Model, default=ActorCritic)


class OnPolicyLearner(Learner[C, M]):
    """`prepare` sees `[time, batch]`. `loss` sees shuffled rows of what `prepare` returned.

    With `sequences`, or a recurrent model, `loss` sees whole columns: `[time, fewer]`. Those can
    hold steps that are not `valid`, which `batch.mean(values)` leaves out. The model is in
    evaluation mode throughout, as it was when it acted.
    """

    @dataclass
    class Config(Learner.Config):
        rollout: int = setting(64, "Steps of one env in a fragment.", ge=1)
        max_lag: int = setting(1, "Batches between an action and its training, at most.", ge=0)
        epochs: int = setting(1, "Passes over each batch.", ge=1, le=10_000)
        minibatch_size: int = setting(256, "Steps per optimiser step, at most.", ge=1)
        normalize_reward: bool = setting(True, "Scale rewards so that returns are about 1.")

    sequences = False
    _scales_rewards = True
    _inner_names = frozenset({"_learning_layers"})
    _learning_layers: dict[str | None, list[nn.Module]]

    def values(self, model: M, batch: Batch) -> tuple[Tensor, Tensor]:
        """The model's value of each `obs` and of each `next_obs`, as `[time, batch]`."""
        rows = Batch({key: batch[key] for key in _INPUTS if key in batch})
        value = self._value(model, rows.map(lambda x: x.flatten(0, 1))).view_as(batch.reward)
        return value, self.next_values(model, batch, value)

    @torch.no_grad()
    def next_values(self, model: M, batch: Batch, value: Tensor) -> Tensor:
        """The value of each `next_obs`. Most are the following step's `value`.

        To compile a loss that calls this, set `batch.final_value` in `prepare`.
        """
        final = batch.final_value if "final_value" in batch else self.final_values(model, batch)
        return torch.where(_ends(batch.terminated, batch.truncated), final, value.roll(-1, 0))

    @torch.no_grad()
    def final_values(self, model: M, batch: Batch) -> Tensor:
        """The value of `next_obs` where an episode or a fragment ends, and elsewhere 0."""
        ends = _ends(on_host(batch.terminated), on_host(batch.truncated))
        index = upload(ends.flatten().nonzero()[:, 0], self.device)
        rows = Batch({key: batch[f"next_{key}"] for key in _INPUTS if f"next_{key}" in batch})
        value = self._value(model, rows.map(lambda x: x.flatten(0, 1).index_select(0, index)))
        return value.new_zeros(ends.numel()).index_copy_(0, index, value).view(ends.shape)

    def minibatches(self, model: M, batch: Batch) -> Iterator[Batch]:
        size = math.ceil(self.config.minibatch_size * self._shares.get(self.module_id, 1)) or 1
        if self.sequences or model.state_size:
            axis, size = 1, max(size // len(batch.reward), 1)
            choices = torch.arange(batch.reward.shape[1], device=self.device)
        else:
            axis, valid, batch = 0, batch.get("valid"), batch.map(lambda x: x.flatten(0, 1))
            choices = torch.arange(len(batch.reward), device=self.device)
            if valid is not None:
                del batch["valid"]
                choices = true_rows(valid)
        # Even sizes: a last minibatch of a few rows would be a step of pure noise.
        count = -(-len(choices) // size)
        for _ in range(self.config.epochs if count else 0):
            order = choices[torch.randperm(len(choices), device=self.device)]
            for index in order.tensor_split(count):
                yield LazyBatch({k: Deferred(_select, x, axis, index) for k, x in batch.items()})

    def _value(self, model: M, rows: Batch) -> Tensor:
        """Compute values in pieces, so that they need no more memory than a minibatch does."""
        size = max(self.config.minibatch_size, 256)
        starts = range(0, length(rows), size)
        return torch.cat([model.value(Batch(take(rows, slice(i, i + size)))) for i in starts])

    def _update(self, *args: Any) -> None:
        # Actors use evaluation mode. Dropout or a batch's own statistics would make another policy.
        self._learning_layers = {key: _learning_layers(x) for key, x in self.modules.items()}
        with in_mode(False, *self.modules.values()):
            super()._update(*args)

    def _measure_observations(self, model: M, batch: Batch) -> None:
        """Layers such as batch norm learn their statistics as the normaliser does."""
        super()._measure_observations(model, batch)
        if not (layers := self._learning_layers[self.module_id]):
            return
        rows = Batch({key: batch[key] for key in (*_INPUTS, "env", "episode_step") if key in batch})
        choices = true_rows(batch.get("valid", torch.ones_like(batch.terminated)).flatten())
        chosen = choices[torch.randperm(len(choices), device=self.device)[:_MEASURED_ROWS]]
        if len(chosen) > 1:
            rows = rows.map(lambda x: x.flatten(0, 1).index_select(0, chosen))
            with in_mode(True, *layers):
                model.act(rows, True)
                if type(model).value not in (Model.value, ActorCritic.value):
                    model.value(rows)


def _learning_layers(model: nn.Module) -> list[nn.Module]:
    """The layers in training mode that keep statistics, other than asyncrl's own normalisers."""
    return [
        layer
        for layer in model.modules()
        if layer.training
        and not isinstance(layer, Model)
        and not type(layer).__module__.startswith("asyncrl.")
        and next(layer.buffers(recurse=False), None) is not None
    ]


def _ends(terminated: Tensor, truncated: Tensor) -> Tensor:
    ends = terminated | truncated
    return torch.cat([ends[:-1], torch.ones_like(ends[:1])])


def _select(nest: Nest, axis: int, index: Tensor) -> Nest:
    return map_nest(lambda x: x.index_select(axis, index), nest)

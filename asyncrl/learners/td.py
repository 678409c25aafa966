"""What algorithms that bootstrap from stored transitions share: targets, errors and priorities."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import TypeVar

from asyncrl.compute.transfers import download
from asyncrl.data import Batch, map_nest, take
from asyncrl.internals import foreach_copy_, foreach_lerp_
from asyncrl.learners.adam import Adam
from asyncrl.learners.learner import Learner
from asyncrl.learners.optimizers import Optimizer
from asyncrl.learners.value_range import HIGH, LOW, ValueRange, return_bounds
from asyncrl.models import Ensemble, Model
from asyncrl.models.modes import evaluating
from asyncrl.settings import setting

_LOSSES: dict[str, Callable[..., Tensor]] = {
    "l1": functional.l1_loss,
    "l2": functional.mse_loss,
    "huber": functional.huber_loss,
}


class _Pair(NamedTuple):
    """The matching tensors of a target network and of the network that it trails."""

    target: list[Tensor]
    online: list[Tensor]


def split_updates(batch: Batch) -> Iterator[Batch]:
    """Give one minibatch for each entry of `[updates, ...]`. Plain rows are one minibatch."""
    if "reward" in batch and batch.reward.ndim >= 2:
        yield from (Batch(take(batch, i)) for i in range(len(batch.reward)))
    else:
        yield batch


C = TypeVar("C", bound="TDLearner.Config", default="TDLearner.Config")
M = TypeVar("M", bound=Model, default=Model)


class TDLearner(Learner[C, M]):
    """`loss` sees transitions, where the target is `reward + discount * value(next_obs)`."""

    @dataclass
    class Config(Learner.Config):
        batch_size: int = setting(256, "Transitions, or sequences, per optimiser step.", ge=1)
        max_grad_norm: float | None = setting(None, "Gradients are clipped to it.", gt=0)
        momentum: float = setting(0.9, "The first beta of Adam.", ge=0, le=0.9999)
        tau: float = setting(0.005, "How far the target network moves; 1 copies.", gt=0, le=1)
        target_every: int = setting(1, "Optimiser steps between moves of the target.", ge=1)
        loss: Literal["l1", "l2", "huber"] = setting("l2", "The loss on a value's error.")

    _inner_names = frozenset({"targets", "_pairs", "_errors", "_step_errors", "_ranges"})

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.targets: dict[str, nn.Module] = {}
        self._pairs: dict[str, tuple[_Pair, _Pair]] = {}
        """By module id, the parameters and then the buffers of each target network."""
        self._errors: defaultdict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._step_errors: list[tuple[str, Tensor, Tensor]] = []
        """Each step empties it, because a growing list would need a new graph each time."""
        self._ranges: dict[str, ValueRange] = {}
        super().__init__(*args, **kwargs)

    @property
    def target(self) -> Any:
        """The target network of the module that is being worked on."""
        return self.targets.get(self.module_id or next(iter(self.modules)))

    def target_of(self, model: M) -> nn.Module | None:
        """The part of a model that its target network is a trailing copy of, if it has one."""
        return model

    @contextlib.contextmanager
    def bootstrapping(self, model: M) -> Iterator[None]:
        """Compute targets within this: it records no gradients, and sets evaluation mode."""
        with torch.no_grad(), evaluating(model):
            yield

    def make_optimizer(self, model: M) -> Optimizer:
        return Adam(model.parameters(), self.config.lr, 1e-8, self.config.momentum)

    def minibatches(self, model: M, batch: Batch) -> Iterator[Batch]:
        return split_updates(batch)

    def regress(self, batch: Batch, value: Tensor, target: Tensor) -> Tensor:
        """The loss of `[rows]` or `[critics, rows]` values, whose errors become the priorities."""
        if target.shape != batch.reward.shape or value.shape[-1:] != target.shape:
            raise ValueError(
                f"regress needs a value and a target for each of {len(batch.reward)} rows, but "
                f"their shapes are {list(value.shape)} and {list(target.shape)}."
            )
        value, target = value.float(), target.detach().float().expand_as(value)
        losses = _LOSSES[self.config.loss](value, target, reduction="none")
        error = (value.detach() - target).abs_().reshape(-1, len(batch.reward)).mean(0)
        self.prioritize(batch, error)
        self.log("q", batch.mean(value.detach().movedim(-1, 0)))
        self.log("td_error", batch.mean(error))
        return (losses * batch.weight if "weight" in batch else losses).mean()

    def prioritize(self, batch: Batch, priority: Tensor) -> None:
        """Give each row a priority in replay, such as its loss. The step's last call counts."""
        if priority.shape != batch.reward.shape:
            raise ValueError(
                f"prioritize needs a priority for each step, so {list(batch.reward.shape)}, but "
                f"got {list(priority.shape)}."
            )
        if "id" in batch:
            key = self.module_id or next(iter(self.modules))
            self._step_errors.append((key, batch.id.flatten(), priority.detach().float().flatten()))

    def take_priorities(self) -> dict[str, tuple[np.ndarray, ...]]:
        """Give the ids and the priorities of the last update's rows, by module id."""
        self._keep_errors()
        errors, self._errors = self._errors, defaultdict(list)
        joined = {key: tuple(map(torch.cat, zip(*x, strict=True))) for key, x in errors.items()}
        return map_nest(Tensor.numpy, download(joined))

    def update(
        self, batches: Batch | Mapping[str, Batch], abort: Callable[[], bool] = lambda: False
    ) -> dict[str, float]:
        """Train, and warn once if the values given to `regress` stay beyond any possible return."""
        metrics = super().update(batches, abort)
        for key, values in self._ranges.items():
            values.check(metrics, f"{key}/" if self._several else "", self.config.gamma)
        return metrics

    def process_gradients(self, model: M, gradients: list[Tensor]) -> None:
        if self.config.max_grad_norm:  # Or the norm would be computed only to be logged.
            super().process_gradients(model, gradients)

    def set_weights(self, weights: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Set the weights of the named modules, and of their target networks too."""
        super().set_weights(weights)
        for key in weights:
            if (source := self.target_of(self.modules[key])) is not None:
                self.targets[key].load_state_dict(source.state_dict())

    def state_dict(self) -> dict[str, Any]:
        targets = {key: dict(target.state_dict()) for key, target in self.targets.items()}
        ranges = {key: [x.low, x.high] for key, x in self._ranges.items()}
        return super().state_dict() | {"targets": targets, "value_ranges": ranges}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for key, target in self.targets.items():
            target.load_state_dict(state["targets"][key])
        for key in self._ranges:
            self._ranges[key] = ValueRange(*state.get("value_ranges", {}).get(key, ()))

    def _attach(self, key: str, model: M) -> None:
        super()._attach(key, model)
        self._ranges[key] = ValueRange()
        if (source := self.target_of(model)) is None:
            return
        target = self.targets[key] = copy.deepcopy(source).requires_grad_(False).eval()
        for critics in (x for x in target.modules() if isinstance(x, Ensemble)):
            # A critic's dropout stands in for a larger ensemble (Hiraoka et al. 2022).
            for layer in (x for x in critics.modules() if isinstance(x, nn.Dropout)):
                layer.train()
        # Walking the modules at each step would cost more than moving a small target.
        parameters = _Pair(list(target.parameters()), list(source.parameters()))
        self._pairs[key] = parameters, _Pair(list(target.buffers()), list(source.buffers()))

    def _detach(self, key: str) -> None:
        super()._detach(key)
        del self._ranges[key]
        self.targets.pop(key, None)
        self._pairs.pop(key, None)

    def _optimise(self, prepared: dict[str, Batch], abort: Callable[[], bool]) -> None:
        self._errors.clear()
        self._step_errors = []
        super()._optimise(prepared, abort)
        for _, _, batch in self._each(prepared):
            if "discount" in batch:  # As metrics, so that they cost no wait of their own.
                low, high = return_bounds(batch)
                self.log(LOW, low)
                self.log(HIGH, high)

    def _step(self, minibatches: dict[str, Batch], fed: list[str]) -> None:
        super()._step(minibatches, fed)
        self._keep_errors()

    def _keep_errors(self) -> None:
        for key, ids, error in self._step_errors:
            self._errors[key].append((ids, error))
        self._step_errors = []

    def _apply_gradients(self, fed: list[str]) -> None:
        super()._apply_gradients(fed)
        if (self.updates + 1) % self.config.target_every == 0:
            with torch.no_grad():
                for key in (key for key in fed if key in self._trained and key in self._pairs):
                    parameters, buffers = self._pairs[key]
                    foreach_lerp_(parameters.target, parameters.online, self.config.tau)
                    if buffers.target:
                        foreach_copy_(buffers.target, buffers.online)

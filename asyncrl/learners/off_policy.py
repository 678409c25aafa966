"""What off-policy algorithms share: replayed minibatches, a target network, and priorities."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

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
from asyncrl.learners.solo import size_of
from asyncrl.models import OffPolicyModel
from asyncrl.settings import setting

_LOSSES: dict[str, Any] = {
    "l1": functional.l1_loss,
    "l2": functional.mse_loss,
    "huber": functional.huber_loss,
}


def split_updates(batch: Batch) -> Iterator[Batch]:
    """`[updates, rows]` as so many minibatches, or plain rows as one."""
    if "reward" in batch and batch.reward.ndim == 2:
        yield from (Batch(take(batch, i)) for i in range(len(batch.reward)))
    else:
        yield batch


C = TypeVar("C", bound="OffPolicyLearner.Config", default="OffPolicyLearner.Config")
M = TypeVar("M", bound=OffPolicyModel, default=OffPolicyModel)


class OffPolicyLearner(Learner[C, M]):
    """`loss` sees rows from replay, where the target is `reward + discount * value(next_obs)`.

    ```
    learner.observe(steps)                      # each new [time, batch], once
    learner.update(buffer.sample(8, 256))       # eight optimiser steps
    buffer.update_priorities(*learner.take_priorities()["default"])
    ```
    """

    @dataclass
    class Config(Learner.Config):
        batch_size: int = setting(256, "Transitions per optimiser step.", ge=1)
        max_grad_norm: float | None = setting(None, "Gradients are clipped to it.", gt=0)
        updates_per_step: float = setting(1.0, "Optimiser steps per env step.", gt=0, le=10_000)
        learning_starts: int = setting(1000, "Steps in replay before the first update.", ge=0)
        random_steps: int | None = setting(
            None,
            "Env steps of random actions; null is `learning_starts`, or 0 with `init_from`.",
            ge=0,
        )
        rollout: int = setting(8, "Steps of one env in a fragment.", ge=1)
        train_every: int = setting(32, "Env steps per round of updates and new weights.", ge=1)
        max_lag: int | None = setting(
            None, "Rounds that actors may be ahead. 0 takes turns; null keeps all busy.", ge=0
        )
        n_step: int = setting(1, "Rewards in a target, before its bootstrap.", ge=1, le=1000)
        tau: float = setting(0.005, "How far the target network moves; 1 copies.", gt=0, le=1)
        target_every: int = setting(1, "Optimiser steps between those moves.", ge=1)
        loss: Literal["l1", "l2", "huber"] = setting("l2", "Of a value's error.")
        normalize_reward: bool = setting(False, "Scale rewards so that returns are about 1.")

    defaults: ClassVar[dict[str, Any]] = {
        "model": {"hidden": [256, 256], "activation": "relu"},
        "actors": {"loops": 4},
    }
    _scales_rewards = True
    _inner_names = frozenset({"targets", "_pairs", "_errors", "_step_errors"})

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.targets: dict[str, Any] = {}
        self._pairs: dict[str, Any] = {}
        self._errors: defaultdict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._step_errors: list[tuple[Any, Tensor, Tensor]] = []
        """Emptied after each step, because a list that grows would need a new graph each time."""
        super().__init__(*args, **kwargs)

    @property
    def target(self) -> Any:
        """The target network of the module that is being worked on."""
        return self.targets[self.module_id or next(iter(self.targets))]

    def target_of(self, model: M) -> nn.Module:
        """The part of a model that its target network is a trailing copy of."""
        return model

    def make_optimizer(self, model: M) -> Optimizer:
        return Adam(model.parameters(), self.config.lr, eps=1e-8)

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
        if "id" in batch:
            self._step_errors.append((self.module_id, batch.id, error))
        self.log("q", value)
        self.log("td_error", error)
        return (losses * batch.weight if "weight" in batch else losses).mean()

    def take_priorities(self) -> dict[str, tuple[np.ndarray, ...]]:
        """By module id, the ids and errors that `regress` saw in the last update."""
        self._keep_errors()
        errors, self._errors = self._errors, defaultdict(list)
        joined = {key: tuple(map(torch.cat, zip(*x, strict=True))) for key, x in errors.items()}
        return map_nest(Tensor.numpy, download(joined))

    @torch.no_grad()
    def observe(self, steps: Batch | Mapping[str, Batch]) -> None:
        """Take new steps into the normalisers, which replayed ones would weigh unevenly."""
        for key, model, batch in self._each(self._tensors(steps)):
            if key not in self.frozen:
                self._measure_observations(model, batch)
                self._measure_rewards(model, batch)
                model.env_steps += size_of(batch)

    def process_gradients(self, model: M, gradients: list[Tensor]) -> None:
        if self.config.max_grad_norm:  # Or the norm would be computed only to be logged.
            super().process_gradients(model, gradients)

    def set_weights(self, weights: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Their targets get them too."""
        super().set_weights(weights)
        for key in weights:
            self.targets[key].load_state_dict(self.target_of(self.modules[key]).state_dict())

    def state_dict(self) -> dict[str, Any]:
        targets = {key: dict(target.state_dict()) for key, target in self.targets.items()}
        return super().state_dict() | {"targets": targets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for key, target in self.targets.items():
            target.load_state_dict(state["targets"][key])

    def _attach(self, key: str, model: M) -> None:
        super()._attach(key, model)
        source = self.target_of(model)
        pair = self.targets[key], _ = copy.deepcopy(source).requires_grad_(False).eval(), source
        # Walking the modules at each step would cost more than moving a small target.
        self._pairs[key] = [list(x.parameters()) for x in pair], [list(x.buffers()) for x in pair]

    def _detach(self, key: str) -> None:
        super()._detach(key)
        del self.targets[key], self._pairs[key]

    def _unseen(self, given: dict[str, Batch]) -> dict[str, Batch]:
        return {}

    def _optimise(self, *args: Any) -> None:
        self._errors.clear()
        self._step_errors = []
        super()._optimise(*args)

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
                for key in (key for key in fed if key not in self.frozen):
                    (ours, theirs), buffers = self._pairs[key]
                    foreach_lerp_(ours, theirs, self.config.tau)
                    if buffers[0]:
                        foreach_copy_(*buffers)

"""What off-policy algorithms share: their pace, their normalisers and the training of memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import TypeVar

from asyncrl.compute.transfers import upload_batch
from asyncrl.data import FIRST_STEP, Batch, Nest
from asyncrl.learners.solo import size_of
from asyncrl.learners.td import TDLearner
from asyncrl.models import Model, OffPolicyModel
from asyncrl.settings import setting

C = TypeVar("C", bound="OffPolicyLearner.Config", default="OffPolicyLearner.Config")
M = TypeVar("M", bound=OffPolicyModel, default=OffPolicyModel)


class OffPolicyLearner(TDLearner[C, M]):
    """A Learner whose `loss` gets rows from replay. Without a run, it is driven like this:

    ```
    learner.observe(steps)                      # each new [time, batch], once
    learner.update(buffer.sample(8, 256))       # eight optimiser steps
    buffer.update_priorities(*learner.take_priorities()["default"])
    ```
    """

    @dataclass
    class Config(TDLearner.Config):
        updates_per_step: float | None = setting(
            1.0,
            "Optimiser steps per env step. With null, neither side waits for the other.",
            gt=0,
            le=10_000,
        )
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
        normalize_reward: bool = setting(False, "Scale rewards so that returns are about 1.")

    defaults: ClassVar[dict[str, Any]] = {
        "model": {"hidden": [256, 256], "activation": "relu"},
        "actors": {"loops": 4},
    }
    _scales_rewards, _measures_updates = True, False

    @torch.no_grad()
    def observe(self, steps: Batch | Mapping[str, Batch]) -> None:
        """Take new steps into the normalisers, which replayed ones would weigh unevenly."""
        for key, model, batch in self._each(self._tensors(steps)):
            if key not in self.frozen:
                self._measure_observations(model, batch)
                scaled = self.config.normalize_reward
                self.measure_rewards(model, self._with_bonus(model, batch) if scaled else batch)
                model.env_steps += size_of(batch)

    @torch.no_grad()
    def _observe_some(self, obs: Mapping[str, Nest]) -> None:
        """Take rows of observations into the normalisers, where `observe` was given none."""
        for key, model, rows in self._each({k: Batch(obs=x) for k, x in obs.items()}):
            if key not in self.frozen:
                self._measure_observations(model, upload_batch(rows, self.device))

    def joint_loss(self, batches: dict[str, Batch]) -> Tensor:
        return super().joint_loss({key: self.remember(key, x) for key, x in batches.items()})

    def remember(self, module_id: str, batch: Batch) -> Batch:
        """Turn a recurrent model's sequences into rows, with states from the current weights.

        `state` goes with `obs`, and passes gradients to earlier steps. `next_state` goes with
        `next_obs`. If the target network is a whole model, `target_state` is its own `next_state`.
        `valid` is false in the rows that only pad a sequence.
        """
        model, target = self.modules[module_id], self.targets.get(module_id)
        if not (isinstance(model, Model) and model.state_size):
            return batch
        if "last" not in batch:  # A sampler of single steps gives the states that were stored.
            is_whole = isinstance(target, OffPolicyModel)
            return Batch(batch, target_state=batch.next_state) if is_whole else batch
        steps = Batch({key: x for key, x in batch.items() if key != "burn_in"})
        steps.valid = ~batch.padding
        steps.state, after = model.states(batch)
        last = batch.last[..., None].expand_as(after)
        steps.next_state = after.detach().gather(0, last)
        if isinstance(target, OffPolicyModel):
            steps.target_state = target.states(batch)[1].gather(0, last)
        return steps.rows()

    def _update(self, given: dict[str, Batch], abort: Callable[[], bool]) -> None:
        """A sampler may give observations that no step had, such as those of a dataset."""
        for key, model, batch in self._each(given):
            learns = isinstance(model, Model) and key not in self.frozen
            if learns and "obs" in batch and not model.holds_normalizer():
                model.preprocess.widen(batch.obs)
        super()._update(given, abort)

    def _scale_rewards(self, model: M, batch: Batch) -> Batch:
        scaled = super()._scale_rewards(model, batch)
        if FIRST_STEP in batch:
            scaled[FIRST_STEP] = dict(super()._scale_rewards(model, Batch(batch[FIRST_STEP])))
        return scaled

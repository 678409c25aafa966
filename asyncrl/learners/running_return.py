"""The discounted sum of each env's rewards so far, whose size sets the scale of rewards."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.data import Batch
from asyncrl.learners.learner import Learner


class RunningReturn:
    """running[t] = reward[t] + gamma * running[t - 1], from 0 at the start of each episode."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._carried: dict[int, float] = {}

    def __call__(self, batch: Batch) -> Tensor:
        """For a `[time, batch]`. Each column goes on from the last one of its `env`, if given."""
        own = batch.reward.numpy(force=True).astype(np.float64)
        carry = self._gamma * ~(batch.terminated | batch.truncated).numpy(force=True)
        if "valid" in batch:
            carry[~batch.valid.numpy(force=True)] = 1
        weight = np.ones(own.shape)
        weight[1:] = carry[:-1].cumprod(0)
        for t in range(1, len(own)):
            own[t] += carry[t - 1] * own[t - 1]
        before = np.zeros(own.shape[1])
        for i, env in enumerate(batch.env[0].tolist() if "env" in batch else []):
            before[i] = self._carried.get(env, 0.0)
            self._carried[env] = carry[-1, i] * (own[-1, i] + weight[-1, i] * before[i])
        return torch.from_numpy(own + weight * before).to(batch.reward.device)


class ScalingLearner(Learner):
    """A Learner with the setting `normalize_reward`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._running_returns: dict[Any, RunningReturn] = {}
        super().__init__(*args, **kwargs)

    def _attach(self, key: str, model: Any) -> None:
        super()._attach(key, model)
        self._running_returns[key] = RunningReturn(self.config.gamma)

    def _measure_rewards(self, model: Any, batch: Batch) -> None:
        if not self.config.normalize_reward:
            model.returns.count.zero_()  # The weights may come from a run that did normalise.
        elif len(returns := batch.where_valid(self._running_returns[self.module_id](batch))):
            model.returns.update(returns.flatten())

    def _scale_rewards(self, model: Any, batch: Batch) -> Batch:
        return Batch(batch, reward=batch.reward * model.reward_scale)

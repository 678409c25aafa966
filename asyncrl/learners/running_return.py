"""The discounted sum of each env's rewards so far, whose size sets the scale of rewards."""

import numpy as np
import torch
from torch import Tensor

from asyncrl.data import Batch


class RunningReturn:
    """running[t] = reward[t] + gamma * running[t - 1], from 0 at the start of each episode."""

    def __init__(self, gamma: float) -> None:
        self._gamma = gamma
        self._carried: dict[int, float] = {}

    def __call__(self, batch: Batch) -> Tensor:
        """For a `[time, batch]`. Each column goes on from the last one of its `env`, if given."""
        own = batch.reward.numpy(force=True).astype(np.float64)
        carry = self._gamma * ~(batch.terminated | batch.truncated).numpy(force=True)
        weight = np.ones(own.shape)
        weight[1:] = carry[:-1].cumprod(0)
        for t in range(1, len(own)):
            own[t] += carry[t - 1] * own[t - 1]
        before = np.zeros(own.shape[1])
        for i, env in enumerate(batch.env[0].tolist() if "env" in batch else []):
            before[i] = self._carried.get(env, 0.0)
            self._carried[env] = carry[-1, i] * (own[-1, i] + weight[-1, i] * before[i])
        return torch.from_numpy(own + weight * before).to(batch.reward.device)

"""Tracks each env's discounted sum of rewards, by whose size the Learner scales rewards."""

import numpy as np

from asyncrl.compute.transfers import on_host
from asyncrl.data import Batch

REWARD_FIELDS = "reward", "terminated", "truncated", "valid", "env"


class RunningReturn:
    """running[t] = reward[t] + gamma * running[t - 1], from 0 at the start of each episode."""

    def __init__(self, gamma: float) -> None:
        self.gamma = gamma
        self._carried: dict[int, float] = {}

    def __call__(self, batch: Batch) -> np.ndarray:
        """The sum at each valid step. A column continues from the last column of its `env`."""
        batch = Batch({key: on_host(batch[key]).numpy() for key in REWARD_FIELDS if key in batch})
        own = batch.reward.astype(np.float64)
        carry = self.gamma * ~(batch.terminated | batch.truncated)
        if "valid" in batch:
            carry[~batch.valid] = 1
        weight = np.ones(own.shape)
        weight[1:] = carry[:-1].cumprod(0)
        for t in range(1, len(own)):
            own[t] += carry[t - 1] * own[t - 1]
        before = np.zeros(own.shape[1])
        for i, env in enumerate(batch.env[0].tolist() if "env" in batch else []):
            before[i] = self._carried.get(env, 0.0)
            self._carried[env] = carry[-1, i] * (own[-1, i] + weight[-1, i] * before[i])
        return batch.where_valid(own + weight * before).ravel()

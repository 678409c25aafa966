"""Algorithms as a user would extend them: each adds a term to the loss, and logs it."""

import time
from typing import Any

from torch import Tensor

import asyncrl

WEIGHT = 1e-3
PASS_SECONDS = 0.005


class PenalisedPPO(asyncrl.PPO):
    """Keeps the policy's features small."""

    def objective(self, outputs: asyncrl.Batch, batch: asyncrl.Batch) -> Tensor:
        penalty = batch.mean(outputs.features.square().mean(-1))
        self.log("feature_penalty", penalty)
        return super().objective(outputs, batch) + WEIGHT * penalty


class SleepingModel(asyncrl.ActorCritic):
    """A forward pass of acting leaves the core free for a while, as one on a device would."""

    def act(self, inputs: asyncrl.Batch, deterministic: bool) -> dict[str, Any]:
        time.sleep(PASS_SECONDS)
        return super().act(inputs, deterministic)


class SleepingPPO(asyncrl.PPO):
    Model = SleepingModel


class PenalisedSleepingPPO(PenalisedPPO):
    Model = SleepingModel


class PenalisedSAC(asyncrl.SAC):
    """Keeps the actor's last layer small, so that tanh does not saturate."""

    def loss(self, model: Any, batch: asyncrl.Batch) -> Tensor:
        penalty = model.actor.head.weight.square().sum()
        self.log("head_penalty", penalty)
        return super().loss(model, batch) + WEIGHT * penalty


class PenalisedGRPO(asyncrl.GRPO):
    """Keeps each token's log-probability near the sampler's."""

    def objective(self, model: Any, log_prob: Tensor, batch: asyncrl.Batch) -> Tensor:
        penalty = batch.mean((log_prob - batch.log_prob).square())
        self.log("drift_penalty", penalty)
        return super().objective(model, log_prob, batch) + WEIGHT * penalty


class PenalisedAlphaZero(asyncrl.AlphaZero):
    """Keeps the value head small."""

    def loss(self, model: Any, batch: asyncrl.Batch) -> Tensor:
        penalty = model.value_head.weight.square().sum()
        self.log("head_penalty", penalty)
        return super().loss(model, batch) + WEIGHT * penalty

"""TD3 with a cloning term, for a dataset (Fujimoto and Gu 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from asyncrl.data import Batch
from asyncrl.learners import OfflineTDLearner
from asyncrl.models import QActorCritic
from asyncrl.settings import setting


class OfflinePolicy(QActorCritic):
    """This model has the same weights as TD3's, so TD3 can go on from it with `init_from`."""

    def explore(self, inputs: Batch, mean: Tensor, hidden: Tensor) -> Tensor:
        return mean.tanh()


C = TypeVar("C", bound="TD3BC.Config", default="TD3BC.Config")
M = TypeVar("M", bound=QActorCritic, default=OfflinePolicy)


class TD3BC(OfflineTDLearner[C, M]):
    @dataclass
    class Config(QActorCritic.Settings, OfflineTDLearner.Config):
        alpha: float = setting(2.5, "Weight of the critic's value beside cloning.", ge=0)
        policy_delay: int = setting(2, "Steps of the critics for each of the actor.", ge=1)
        target_every: int = setting(2, "Optimiser steps between moves of the target.", ge=1)
        target_noise: float = setting(0.2, "Deviation of noise on the target's action.", ge=0)
        target_noise_clip: float = setting(0.5, "The target's noise is clipped to this.", ge=0)

    Model = OfflinePolicy

    def target_of(self, model: M) -> nn.Module:
        return nn.ModuleDict({"actor": model.actor, "critics": model.critics})

    def loss(self, model: M, batch: Batch) -> Tensor:
        features = model.features(batch.obs, augment=True)
        with self.bootstrapping(model):
            returns = self.returns(model, batch)
        loss = self.regress(batch, model.critics(features, batch.action), returns)
        if self.updates % self.config.policy_delay:
            return loss
        features = features.detach()
        action = model.actor(features)[0].tanh()
        value = model.critics(features, action, members=slice(1), frozen=True)
        # Over the values' size, so that `alpha` means the same for any scale of rewards.
        gain = value.mean() / value.detach().abs().mean().clamp_min(1e-6)
        distance = (action - batch.action.reshape(action.shape)).square().mean()
        self.log("policy_loss", policy_loss := distance - self.config.alpha * gain)
        return loss + policy_loss

    def returns(self, model: M, batch: Batch) -> Tensor:
        features, most = model.features(batch.next_obs, augment=True), self.config.target_noise_clip
        action = self.target.actor(features)[0].tanh()
        noise = (self.config.target_noise * torch.randn_like(action)).clamp(-most, most)
        next_values = self.target.critics(features, (action + noise).clamp(-1, 1))
        return batch.reward + batch.discount * next_values.amin(0)

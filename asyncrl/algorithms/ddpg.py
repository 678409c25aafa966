"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from typing_extensions import TypeVar

from asyncrl.data import Batch
from asyncrl.learners import OffPolicyLearner
from asyncrl.models import QActorCritic
from asyncrl.settings import setting


class DeterministicPolicy(QActorCritic):
    def explore(self, inputs: Batch, mean: Tensor, hidden: Tensor) -> Tensor:
        algo, noise = self.algo, self.noise(inputs)
        if algo.sde:  # With features of length 1, each action's noise still has a deviation of 1.
            noise = (normalize(hidden)[:, None] @ noise).squeeze(1)
        final = algo.noise_std if algo.noise_final_std is None else algo.noise_final_std
        deviation = self.anneal(algo.noise_std, final, algo.noise_steps)
        return (mean.tanh() + deviation * noise).clamp(-1, 1)


C = TypeVar("C", bound="DDPG.Config", default="DDPG.Config")
M = TypeVar("M", bound=QActorCritic, default=DeterministicPolicy)


class DDPG(OffPolicyLearner[C, M]):
    """One optimiser step moves the critics and the actor, each by its own term of the loss."""

    @dataclass
    class Config(QActorCritic.Settings, OffPolicyLearner.Config):
        lr: float = setting(1e-3, "Learning rate.", ge=0)
        critics: int = setting(1, "Critics in the ensemble.", ge=1, le=1000)
        policy_delay: int = setting(1, "Steps of the critics for each of the actor.", ge=1)
        noise_std: float = setting(0.1, "Deviation of the noise, for actions on [-1, 1].", ge=0)
        noise_final_std: float | None = setting(None, "The last deviation; null keeps it.", ge=0)
        noise_steps: int = setting(100_000, "Env steps over which the deviation moves.", ge=1)
        target_noise: float = setting(0.0, "Deviation of noise on the target's action.", ge=0)
        target_noise_clip: float = setting(0.5, "The target's noise is clipped to this.", ge=0)

    Model = DeterministicPolicy

    def target_of(self, model: M) -> nn.Module:
        if model.state_size:  # The target then has a memory of its own.
            return model
        return nn.ModuleDict({"actor": model.actor, "critics": model.critics})

    def loss(self, model: M, batch: Batch) -> Tensor:
        features = model.features(batch.obs, augment=True, state=batch.get("state"))
        values = model.critics(features, batch.action)
        with self.bootstrapping(model):
            returns = self.returns(model, batch)
        loss = self.regress(batch, values, returns)
        if self.updates % self.config.policy_delay:
            return loss
        features = features.detach()
        action = model.actor(features)[0].tanh()
        policy_loss = -batch.mean(model.critics(features, action, members=slice(1), frozen=True)[0])
        self.log("policy_loss", policy_loss)
        return loss + policy_loss

    @torch.no_grad()
    def returns(self, model: M, batch: Batch) -> Tensor:
        """reward + discount * min Q_target(next_obs, the target actor's action + noise)."""
        reader = self.target if model.state_size else model
        features = reader.features(batch.next_obs, augment=True, state=batch.get("target_state"))
        action = self.target.actor(features)[0].tanh()
        if self.config.target_noise:
            noise = self.config.target_noise * torch.randn_like(action)
            most = self.config.target_noise_clip
            action = (action + noise.clamp(-most, most)).clamp(-1, 1)
        return batch.reward + batch.discount * self.target.critics(features, action).amin(0)

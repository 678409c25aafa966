"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from typing_extensions import TypeVar

from asyncrl.data import Batch
from asyncrl.errors import ConfigError
from asyncrl.learners import OffPolicyLearner
from asyncrl.models import Features, Float32Linear, QActorCritic
from asyncrl.models.distributions import TanhNormal
from asyncrl.settings import setting


class SquashedGaussian(QActorCritic):
    """action = tanh(mean + deviation * noise). With gSDE, see Raffin et al. 2021."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        width = self.actor.size
        if self.algo.sde:
            start = self.config.log_std - 0.5 * math.log(width)
            self.sde_log_std = nn.Parameter(torch.full((width, self.action_size), start))
        else:
            self.log_std = Float32Linear(width, self.action_size)
        self.log_temperature = nn.Parameter(torch.tensor(self.algo.temperature or 1.0).log())

    def log_deviation(self, hidden: Tensor) -> Tensor:
        if self.algo.sde:
            return 0.5 * (hidden.square() @ (2 * self.sde_log_std).exp() + 1e-6).log()
        return self.log_std(hidden).clamp(-20, 2)

    def explore(self, inputs: Batch, mean: Tensor, hidden: Tensor) -> Tensor:
        noise = self.noise(inputs)
        if self.algo.sde:
            return (mean + (hidden[:, None] @ (noise * self.sde_log_std.exp())).squeeze(1)).tanh()
        return (mean + self.log_deviation(hidden).exp() * noise).tanh()

    def distribution(self, inputs: Batch) -> TanhNormal:
        mean, hidden = self.actor(self.features(inputs.obs, state=inputs.get("state")))
        shape = (-1, *(self.action_space.shape or ()))
        return TanhNormal(mean.reshape(shape), self.log_deviation(hidden).reshape(shape))

    def sample(self, features: Features) -> tuple[Tensor, Tensor]:
        """Actions that gradients flow through, and their log-probabilities."""
        mean, hidden = self.actor(features)
        log_std, noise = self.log_deviation(hidden), torch.randn_like(mean)
        x = torch.addcmul(mean, log_std.exp(), noise)
        # log(1 - tanh(x)^2) = 2 (log 2 - x - softplus(-2x)), which stays finite for large x.
        varying = 2 * (x + softplus(-2 * x)) - log_std - 0.5 * noise.square()
        constant = self.action_size * (0.5 * math.log(2 * math.pi) + 2 * math.log(2))
        return x.tanh(), varying.sum(1) - constant


C = TypeVar("C", bound="SAC.Config", default="SAC.Config")
M = TypeVar("M", bound=SquashedGaussian, default=SquashedGaussian)


class SAC(OffPolicyLearner[C, M]):
    """One optimiser step moves the critics, the actor and the temperature, each by its own term."""

    @dataclass
    class Config(QActorCritic.Settings, OffPolicyLearner.Config):
        policy_delay: int = setting(1, "Steps of the critics for each of the actor.", ge=1)
        temperature: float = setting(1.0, "The starting weight of entropy.", ge=0)
        learn_temperature: bool = setting(True, "Steer the entropy to `target_entropy`.")
        target_entropy: float | None = setting(None, "null is -1 for each element of an action.")

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.learn_temperature and not self.temperature:
                raise ConfigError("algo.temperature=0 needs algo.learn_temperature=false.")

    Model = SquashedGaussian
    entropy_per_action: ClassVar[float] = -1.0
    """The target for each element of an action, if `target_entropy` is null."""

    def target_of(self, model: M) -> nn.Module | None:
        """A recurrent model is copied whole, so that the target has a memory of its own."""
        return model if model.state_size else model.critics

    def loss(self, model: M, batch: Batch) -> Tensor:
        features = model.features(batch.obs, augment=True, state=batch.get("state"))
        loss = self.critic_loss(model, batch, features)
        if self.updates % self.config.policy_delay:
            return loss
        features, temperature = features.detach(), self.temperature(model)
        action, log_prob = model.sample(features)
        entropy = -batch.mean(log_prob)
        gain = batch.mean(self.policy_value(model.critics(features, action, frozen=True)))
        policy_loss = -gain - temperature * entropy
        if self.config.learn_temperature:
            wanted, usual = self.config.target_entropy, self.entropy_per_action * model.action_size
            excess = entropy.detach() - (usual if wanted is None else wanted)
            loss = loss + model.log_temperature * excess
        self.log("policy_loss", policy_loss)
        self.log("entropy", entropy)
        self.log("temperature", temperature)
        return loss + policy_loss

    def critic_loss(self, model: M, batch: Batch, features: Features) -> Tensor:
        values = model.critics(features, batch.action)
        with self.bootstrapping(model):
            returns = self.returns(model, batch)
        return self.regress(batch, values, returns)

    @torch.no_grad()
    def returns(self, model: M, batch: Batch) -> Tensor:
        """reward + discount * (Q_target(next_obs, a) - temperature * log p(a)), for a fresh a."""
        features, action, log_prob = self.next_action(model, batch)
        soft_value = self.next_value(features, action) - self.temperature(model) * log_prob
        return batch.reward + batch.discount * soft_value

    def next_action(self, model: M, batch: Batch) -> tuple[Features, Tensor, Tensor]:
        """The target's features of `next_obs`, a fresh action there, and its log-probability."""
        features = model.features(batch.next_obs, augment=True, state=batch.get("next_state"))
        action, log_prob = model.sample(features)
        if "target_state" in batch:
            features = self.target.features(batch.next_obs, state=batch.target_state)
        return features, action, log_prob

    def temperature(self, model: M) -> Tensor | float:
        learned = self.config.learn_temperature
        return model.log_temperature.detach().exp() if learned else self.config.temperature

    def next_value(self, features: Features, action: Tensor) -> Tensor:
        """The value that a target bootstraps from, which is the least of the target critics."""
        return self.target(features, action).amin(0)

    def policy_value(self, values: Tensor) -> Tensor:
        """The value that the actor maximises, given the critics' `[critics, rows]` values."""
        return values.min(0).values

"""Implicit Q-learning (Kostrikov et al. 2022). It asks only about actions that its dataset has."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from typing_extensions import TypeVar

from asyncrl.data import Batch, Nest
from asyncrl.learners import OfflineTDLearner
from asyncrl.models import ActorCritic, Ensemble
from asyncrl.settings import setting


class ActionValues(nn.Module):
    """Two critics, which map preprocessed observations and actions to `[2, rows]` values."""

    def __init__(self, model: ActorCritic) -> None:
        super().__init__()
        space = model.action_space
        self._choices = int(space.n) if isinstance(space, Discrete) else 0
        self.encoder = model.make_encoder(critic=True)
        size, inputs = self.encoder.size, self._choices or math.prod(space.shape or ())
        self.critics = Ensemble(
            nn.Sequential(nn.Linear(size + inputs, size), nn.ReLU(), nn.Linear(size, 1))
            for _ in range(2)
        )

    def forward(self, obs: Nest, action: Tensor) -> Tensor:
        if self._choices:
            action = action[:, None] == torch.arange(self._choices, device=action.device)
        return self.critics(self.encoder(obs), action.float())


class ActorCriticWithQ(ActorCritic):
    """PPO's model with action values added, so PPO can go on from it with `init_from`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.q = ActionValues(self)

    @staticmethod
    def needs(action_space: Space[Any]) -> str | None:
        fits = isinstance(action_space, Box | Discrete)
        return None if fits else "a Box or a Discrete action space"


C = TypeVar("C", bound="IQL.Config", default="IQL.Config")
M = TypeVar("M", bound=ActorCriticWithQ, default=ActorCriticWithQ)


class IQL(OfflineTDLearner[C, M]):
    @dataclass
    class Config(OfflineTDLearner.Config):
        expectile: float = setting(
            0.7, "0.5 is the actions' mean value; 1 is the best.", ge=0, le=1
        )
        beta: float = setting(3.0, "An action's weight is `exp(beta * advantage)`.", ge=0)
        max_weight: float = setting(100.0, "An action's weight is clipped to this.", ge=1)

    Model = ActorCriticWithQ

    def target_of(self, model: M) -> nn.Module:
        return model.q

    def loss(self, model: M, batch: Batch) -> Tensor:
        config, outputs, obs = self.config, model(batch), model.preprocess(batch.obs, critic=True)
        with self.bootstrapping(model):
            returns = batch.reward + batch.discount * model.value(Batch(obs=batch.next_obs))
            action_value = self.target(obs, batch.action).amin(0)
        advantage = action_value - outputs.value
        lean = torch.where(advantage > 0, config.expectile, 1 - config.expectile)
        value_loss = (lean * advantage.square()).mean()
        weight = (config.beta * advantage.detach()).exp().clamp_max(config.max_weight)
        policy_loss = -(weight * outputs.policy.log_prob(batch.action)).mean()
        self.log("value_loss", value_loss)
        self.log("policy_loss", policy_loss)
        return self.regress(batch, model.q(obs, batch.action), returns) + value_loss + policy_loss

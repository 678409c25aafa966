"""Deep Q-learning (Mnih et al. 2015), with the additions that Ape-X uses (Horgan et al. 2018)."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from gymnasium import Space
from gymnasium.spaces import Discrete
from torch import Tensor
from typing_extensions import TypeVar

from asyncrl.data import Batch, Nest
from asyncrl.learners import OffPolicyLearner
from asyncrl.models import Float32Linear, OffPolicyModel
from asyncrl.models.distributions import EpsilonGreedy
from asyncrl.settings import setting


def best(scores: Tensor, mask: Tensor | None) -> Tensor:
    """The legal action with the greatest score."""
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).argmax(1)


class QNetwork(OffPolicyModel):
    """`model(obs)` gives the value of each action. A recurrent one needs `model(obs, state)`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.choices = int(self.action_space.n)  # type: ignore[attr-defined]
        self.encoder = self.make_encoder()
        self.head = Float32Linear(self.encoder.size, self.choices + self.algo.dueling)
        if self.config.recurrent:
            self.memory, self.state_size = self.make_memory(self.encoder.size), self.encoder.size

    @staticmethod
    def needs(action_space: Space[Any]) -> str | None:
        return None if isinstance(action_space, Discrete) else "a Discrete action space"

    def forward(self, obs: Nest, state: Tensor | None = None) -> Tensor:
        features = self.encoder(self.preprocess(obs))
        if self.state_size:
            if state is None:
                raise ValueError("A recurrent model needs its state too: model(obs, state).")
            features, _ = self.memory(features, state)
        outputs = self.head(features)
        if not self.algo.dueling:
            return outputs
        advantage, value = outputs.split([self.choices, 1], 1)
        return advantage + (value - advantage.mean(1, keepdim=True))

    def memory_input(self, obs: Nest) -> Tensor:
        return self.encoder(self.preprocess(obs))

    def epsilon(self, env: Tensor) -> Tensor:
        """Each env's chance of a random action. Evaluation has that of the last training env."""
        rank = (env / (self.env_count - 1).clamp_min(1)).clamp_max(self.env_count > 1)
        final = self.algo.epsilon ** (1 + self.algo.epsilon_spread * rank)
        return self.anneal(final if self.starts_trained else 1.0, final, self.algo.epsilon_steps)

    def act(self, inputs: Batch, deterministic: bool) -> dict[str, Tensor]:
        scores = self(inputs.obs, *states(inputs, "state"))
        if not deterministic:
            chance = torch.where(self.warming_up, 1.0, self.epsilon(inputs.env))
            explores = torch.rand_like(scores[:, 0]) < chance
            scores = torch.where(explores[:, None], torch.rand_like(scores), scores)
        outputs = {"action": best(scores, inputs.get("action_mask"))}
        if self.state_size:
            outputs["next_state"] = self.memory(self.memory_input(inputs.obs), inputs.state)[1]
        return outputs

    def distribution(self, inputs: Batch) -> EpsilonGreedy:
        q = self(inputs.obs, *states(inputs, "state"))
        legal = inputs.get("action_mask", torch.ones_like(q, dtype=torch.bool))
        chance = torch.where(self.warming_up, 1.0, self.epsilon(inputs.env))
        return EpsilonGreedy(best(q, legal), legal, chance)

    def value(self, inputs: Batch) -> Tensor:
        q = self(inputs.obs, *states(inputs, "state"))
        return chosen(q, best(q, inputs.get("action_mask")))


C = TypeVar("C", bound="DQN.Config", default="DQN.Config")
M = TypeVar("M", bound=OffPolicyModel, default=QNetwork)


class DQN(OffPolicyLearner[C, M]):
    @dataclass
    class Config(OffPolicyLearner.Config):
        lr: float = setting(5e-4, "Learning rate.", ge=0)
        batch_size: int = setting(64, "Transitions, or sequences, per optimiser step.", ge=1)
        max_grad_norm: float | None = setting(10.0, "Gradients are clipped to it.", gt=0)
        updates_per_step: float | None = setting(
            0.25, "Optimiser steps per env step.", gt=0, le=10_000
        )
        train_every: int = setting(64, "Env steps per round of updates and new weights.", ge=1)
        n_step: int = setting(3, "Rewards in a target, before its bootstrap.", ge=1, le=1000)
        tau: float = setting(1.0, "How far the target network moves; 1 copies.", gt=0, le=1)
        target_every: int = setting(100, "Optimiser steps between moves of the target.", ge=1)
        loss: Literal["l1", "l2", "huber"] = setting("huber", "The loss on a value's error.")
        double: bool = setting(True, "The online network picks the next action.")
        dueling: bool = setting(True, "Learn a state's value and each action's advantage.")
        epsilon: float = setting(0.05, "The final chance of a random action.", ge=0, le=1)
        epsilon_steps: int = setting(
            10_000, "Env steps over which epsilon falls from 1, if not `init_from`.", ge=1
        )
        epsilon_spread: float = setting(
            0.0, "Env i of n has `epsilon ** (1 + spread * i / (n - 1))`. Ape-X has 7.", ge=0
        )

    Model = QNetwork
    defaults: ClassVar[dict[str, Any]] = OffPolicyLearner.defaults | {
        "actors": {"loops": 8},
        "replay": {"prioritized": True},
    }

    def remember(self, module_id: str, batch: Batch) -> Batch:
        """Without memory too, DQN learns from the steps of `asyncrl.Sequences` as from rows."""
        if "last" in batch and "state" not in batch:
            return Batch({key: x for key, x in batch.items() if key != "burn_in"}).rows()
        return super().remember(module_id, batch)

    def loss(self, model: M, batch: Batch) -> Tensor:
        value = chosen(model(batch.obs, *states(batch, "state")), batch.action)
        with self.bootstrapping(model):
            returns = self.returns(model, batch)
        return self.regress(batch, value, returns)

    @torch.no_grad()
    def returns(self, model: M, batch: Batch) -> Tensor:
        """reward + discount * Q_target(next_obs, the best legal action)."""
        scores = next_q = self.target(batch.next_obs, *states(batch, "target_state"))
        if self.config.double:
            scores = model(batch.next_obs, *states(batch, "next_state"))
        action = best(scores, batch.get("next_action_mask"))
        return batch.reward + batch.discount * chosen(next_q, action)


def states(batch: Batch, key: str) -> list[Tensor]:
    """The model's second argument, which only a recurrent one has."""
    return [batch[key]] if key in batch else []


def chosen(q: Tensor, action: Tensor) -> Tensor:
    """The value of each row's action, given `[rows, choices]` values."""
    return q.gather(1, action[:, None]).squeeze(1)

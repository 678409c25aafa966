"""Parallelised Q-network (Gallici et al. 2025): Q-learning with no replay and no target network."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from typing_extensions import TypeVar

from asyncrl.algorithms.dqn import QNetwork, chosen
from asyncrl.data import Batch
from asyncrl.errors import ConfigError
from asyncrl.learners import OnPolicyLearner, gae
from asyncrl.models import OffPolicyModel
from asyncrl.settings import setting


class NormalisedQNetwork(QNetwork):
    """Layer norm keeps its values in bounds, as a target network does for DQN."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.config.recurrent:
            raise ConfigError("pqn needs model.recurrent=false. For memory, use algo=dqn or ppo.")

    def make_encoder(self, *_: Any, **__: Any) -> Any:
        reader = super().make_encoder(dataclasses.replace(self.config, hidden=[]))
        widths = [reader.size, *([] if self.config.encoder else self.config.hidden)]
        activation = nn.ReLU if self.config.activation == "relu" else nn.Tanh
        encoder: Any = nn.Sequential(reader)
        for before, after in itertools.pairwise(widths):
            encoder.extend([nn.Linear(before, after), nn.LayerNorm(after), activation()])
        if len(widths) == 1:
            encoder.append(nn.LayerNorm(reader.size))
        encoder.size = widths[-1]
        return encoder


C = TypeVar("C", bound="PQN.Config", default="PQN.Config")
M = TypeVar("M", bound=OffPolicyModel, default=NormalisedQNetwork)


class PQN(OnPolicyLearner[C, M]):
    @dataclass
    class Config(OnPolicyLearner.Config):
        lr: float = setting(1e-3, "Learning rate.", ge=0)
        batch_size: int = setting(512, "Env steps per batch.", ge=1)
        rollout: int = setting(32, "Steps of one env in a fragment.", ge=1)
        epochs: int = setting(4, "Passes over each batch.", ge=1, le=10_000)
        minibatch_size: int = setting(128, "Steps per optimiser step, at most.", ge=1)
        max_grad_norm: float | None = setting(
            10.0, "Each module's gradient is clipped to it.", gt=0
        )
        trace_lambda: float = setting(0.65, "0 for one-step returns, 1 for whole ones.", ge=0, le=1)
        dueling: bool = setting(False, "Learn a state's value and each action's advantage.")
        epsilon: float = setting(0.05, "The final chance of a random action.", ge=0, le=1)
        epsilon_steps: int = setting(
            50_000, "Env steps over which epsilon falls from 1, if not `init_from`.", ge=1
        )
        epsilon_spread: float = setting(
            0.0, "Env i of n has `epsilon ** (1 + spread * i / (n - 1))`. Ape-X has 7.", ge=0
        )

    Model = NormalisedQNetwork
    defaults: ClassVar[dict[str, Any]] = {"model": {"hidden": [128, 128], "activation": "relu"}}

    def prepare(self, model: M, batch: Batch) -> Batch:
        """Peng's Q(lambda) is the lambda return whose value is that of the best legal action."""
        value, next_value = self.values(model, batch)
        batch.returns = value + gae(
            reward=batch.reward,
            value=value,
            next_value=next_value,
            terminated=batch.terminated,
            truncated=batch.truncated,
            gamma=self.config.gamma,
            lam=self.config.trace_lambda,
        )
        return batch

    def loss(self, model: M, batch: Batch) -> Tensor:
        value = chosen(model(batch.obs), batch.action)
        error = value - batch.returns
        self.log("q", value)
        self.log("td_error", error.abs())
        return error.square().mean()

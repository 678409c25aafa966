"""Behaviour cloning: the policy learns to take a dataset's actions."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from typing_extensions import TypeVar

from asyncrl.data import Batch
from asyncrl.learners import OfflineLearner
from asyncrl.learners.optimizers import Optimizer
from asyncrl.models import ActorCritic, Model
from asyncrl.settings import setting

C = TypeVar("C", bound="BC.Config", default="BC.Config")
M = TypeVar("M", bound=Model, default=ActorCritic)


class BC(OfflineLearner[C, M]):
    """It trains the policy of PPO's model, and not the value. PPO can go on with `init_from`."""

    @dataclass
    class Config(OfflineLearner.Config):
        lr: float = setting(1e-3, "Learning rate.", ge=0)
        learn_std: bool = setting(
            False, "Fit the deviation of Box actions. It may leave PPO nothing to explore with."
        )

    Model = ActorCritic

    def make_optimizer(self, model: M) -> Optimizer | Sequence[Optimizer]:
        for name, parameter in model.named_parameters():
            if name.endswith("log_std"):
                parameter.requires_grad_(self.config.learn_std)
        return super().make_optimizer(model)

    def loss(self, model: M, batch: Batch) -> Tensor:
        policy = model(batch).policy
        self.log("entropy", policy.entropy())
        return -policy.log_prob(batch.action).mean()

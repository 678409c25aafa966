"""Asynchronous PPO (Petrenko et al. 2020): V-trace's advantages in PPO's clipped objective."""

from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import TypeVar

from asyncrl.algorithms.impala import IMPALA
from asyncrl.models import ActorCritic, Model
from asyncrl.settings import setting

C = TypeVar("C", bound="APPO.Config", default="APPO.Config")
M = TypeVar("M", bound=Model, default=ActorCritic)


class APPO(IMPALA[C, M]):
    @dataclass
    class Config(IMPALA.Config):
        batch_size: int = setting(512, "Env steps per batch.", ge=1)
        rollout: int = setting(32, "Steps of one env in a fragment.", ge=1)
        epochs: int = setting(2, "Passes over each batch.", ge=1, le=10_000)
        trace_lambda: float = setting(0.95, "0 for one-step returns, 1 for whole ones.", ge=0, le=1)
        entropy_coef: float = setting(0.003, "Weight of the entropy bonus.", ge=0)
        clip: float = setting(0.2, "The probability ratio is clipped this far from 1.", gt=0)

    def policy_gain(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.config.clip, 1 + self.config.clip)
        return torch.minimum(ratio * advantage, clipped * advantage)

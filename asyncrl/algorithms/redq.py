"""Randomised ensembled double Q-learning (Chen et al. 2021)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import TypeVar

from asyncrl.algorithms.sac import SAC
from asyncrl.errors import ConfigError
from asyncrl.models import Features
from asyncrl.settings import setting

C = TypeVar("C", bound="REDQ.Config", default="REDQ.Config")


class REDQ(SAC[C]):
    """SAC with many critics, which keep its values sound over many updates for each env step."""

    @dataclass
    class Config(SAC.Config):
        critics: int = setting(10, "Critics in the ensemble.", ge=1, le=1000)
        subset: int = setting(2, "Critics drawn for each target, which is their least.", ge=1)
        updates_per_step: float | None = setting(
            20.0, "Optimiser steps per env step.", gt=0, le=10_000
        )
        train_every: int = setting(8, "Env steps per round of updates and new weights.", ge=1)
        policy_delay: int = setting(20, "Steps of the critics for each of the actor.", ge=1)

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.subset > self.critics:
                raise ConfigError(
                    f"algo.subset={self.subset} critics cannot be drawn from "
                    f"algo.critics={self.critics}. Lower the first or raise the second."
                )

    def next_value(self, features: Features, action: Tensor) -> Tensor:
        members = torch.randperm(self.config.critics, device=self.device)[: self.config.subset]
        return self.target(features, action, members).amin(0)

    def policy_value(self, values: Tensor) -> Tensor:
        return values.mean(0)

"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from dataclasses import dataclass

from typing_extensions import TypeVar

from asyncrl.algorithms.ddpg import DDPG
from asyncrl.settings import setting

C = TypeVar("C", bound="TD3.Config", default="TD3.Config")


class TD3(DDPG[C]):
    """DDPG with two critics, a noisy target action, and an actor that moves half as often."""

    @dataclass
    class Config(DDPG.Config):
        critics: int = setting(2, "Critics in the ensemble.", ge=1, le=1000)
        target_noise: float = setting(0.2, "Deviation of noise on the target's action.", ge=0)
        policy_delay: int = setting(2, "Steps of the critics for each of the actor.", ge=1)
        target_every: int = setting(2, "Optimiser steps between moves of the target.", ge=1)

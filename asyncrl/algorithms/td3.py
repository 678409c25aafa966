"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from dataclasses import dataclass

from asyncrl.algorithms.ddpg import DDPG
from asyncrl.settings import setting


class TD3(DDPG):
    """DDPG with two critics, a noisy target action, and an actor that moves half as often."""

    @dataclass
    class Config(DDPG.Config):
        critics: int = setting(2, "Critics. The target is the least of them.", ge=1, le=1000)
        target_noise: float = setting(0.2, "Deviation of noise on the target's action.", ge=0)
        policy_delay: int = setting(2, "Steps of the critics for each of the actor.", ge=1)
        target_every: int = setting(2, "Optimiser steps between those moves.", ge=1)

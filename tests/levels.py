"""Envs of each kind whose episodes earn their `level`, and report it in `info`."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from tests.language import Lookup
from tests.probes import Counter, vector


class Levelled:
    level = 0

    def add(self, amount=1):
        self.level += amount


class Levels(Levelled, Counter):
    """Two steps. Every second episode is a success, and only those say so."""

    episodes = 0

    def __init__(self, level=0, fault=None, marker=None):
        super().__init__(2, "terminated")
        self.level, self.fault, self.marker = level, fault, marker

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"level": -1, "is_success": True}

    def step(self, action):
        if self.fault and self.level == 2 and not Path(self.marker).exists():
            Path(self.marker).touch()
            if self.fault == "exit":
                os._exit(3)
            raise ZeroDivisionError("the simulator broke")
        obs, _, done, cut, _ = super().step(action)
        self.episodes += done
        info = {"level": self.level if done else -1, "text": "abc"}
        info |= {"is_success": np.True_} if done and self.episodes % 2 else {}
        return obs, self.level * done, done, cut, info


class AsyncLevels(Levels):
    async def step(self, action):
        return super().step(action)

    async def add(self, amount=1):
        self.level += amount


class Bonus(gymnasium.Wrapper):
    """A level that is a wrapper's, and so is saved with the run."""

    def __init__(self, env):
        super().__init__(env)
        self.bonus = 0

    def add(self):
        self.bonus += 1
        self.unwrapped.add()

    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, info | {"bonus": self.bonus}


class TensorLevels(Levelled):
    single_observation_space, single_action_space = Box(0, 9, (1,)), Discrete(2)

    def __init__(self, num_envs):
        self.num_envs, self.success = num_envs, torch.zeros(num_envs, dtype=torch.bool)

    def reset(self, *, seed=None):
        self.t = 0
        return torch.zeros(self.num_envs, 1), {}

    def step(self, action):
        self.t += 1
        done = torch.full((self.num_envs,), self.t % 2 == 0)
        self.success[:] = self.t % 4 == 2
        info = {"is_success": self.success, "level": torch.where(done, self.level, -1)}
        return torch.zeros(self.num_envs, 1), done * self.level, done, done & False, info


class GameLevels(Levelled, ParallelEnv):
    """`a` leaves after one step with a success, and `b` after two with none."""

    def __init__(self):
        self.possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        done, self.agents = {x: x == self.agents[0] for x in actions}, self.agents[1:]
        infos = {x: {"is_success": x == "a", "level": self.level} for x in actions}
        rewards = {x: self.level * done[x] for x in actions}
        return dict.fromkeys(actions, np.zeros(1, np.float32)), rewards, done, {}, infos


def wrapped_game():
    from pettingzoo.utils import BaseParallelWrapper

    return BaseParallelWrapper(GameLevels())


class TextLevels(Levelled, Lookup):
    def step(self, reply):
        return "", float(self.level), True, False, {"is_success": self.level > 0}


KINDS = {
    "single": {"factory": Levels, "wrappers": [gymnasium.wrappers.RecordEpisodeStatistics]},
    "threaded": {"factory": Levels, "threads": True},
    "async": {"factory": AsyncLevels},
    "next step": vector(Levels, "NextStep"),
    "same step": vector(Levels, "SameStep"),
    "disabled": vector(Levels, "Disabled"),
    "processes": vector(Levels, "SameStep", "Async"),
    "tensors": {"factory": TensorLevels},
    "game": {"factory": wrapped_game},
}

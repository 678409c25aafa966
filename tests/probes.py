"""Envs whose right answers are known, and an algorithm that shows what it was given."""

import asyncio
import os
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import asyncrl


class Counter(gymnasium.Env):
    """The observation is the step index, each reward is 1, and it ends after `length` steps."""

    observation_space = Box(0, np.inf, (1,), np.float32)
    action_space = Discrete(2)

    def __init__(self, length=3, ending="truncated"):
        self.length, self.ending, self.total = length, ending, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.obs(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t += 1
        self.total += 1
        done = self.t == self.length
        terminated = done and self.ending != "truncated"
        return self.obs(), 1.0, terminated, done and self.ending != "terminated", {}

    def obs(self):
        return np.array([self.t], np.float32)


class Constant(Counter):
    def obs(self):
        return np.ones(1, np.float32)


class AsyncCounter(Counter):
    async def reset(self, **kwargs):
        await asyncio.sleep(0)
        return super().reset(**kwargs)

    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


class Faulty(Counter):
    """Goes wrong at its step number `at`."""

    def __init__(self, fault, at=50):
        super().__init__(length=7)
        self.fault, self.at = fault, at

    def step(self, action):
        obs, reward, *rest = super().step(action)
        fault = self.fault if self.total == self.at else None
        if fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if fault == "exit":
            os._exit(3)
        if fault == "sys.exit":
            raise SystemExit(0)
        if fault == "segfault":
            os.kill(os.getpid(), 11)
        if fault == "hang":
            time.sleep(3600)
        odd = {"nan obs": obs * np.nan, "inf obs": obs + np.inf, "shape": np.zeros(2, np.float32)}
        reward = {"nan reward": np.nan, "inf reward": -np.inf}.get(fault, reward)
        return odd.get(fault, obs), reward, *rest


class Closing(Counter):
    """Leaves a file for each env that is made, and renames it when that env is closed."""

    def __init__(self, folder, index):
        super().__init__()
        self.file = Path(folder) / f"{index}-{os.getpid()}-{id(self)}.open"
        self.file.touch()

    def close(self):
        self.file.rename(self.file.with_suffix(".closed"))


class Match(gymnasium.Env):
    """One step, rewarded for an action that matches the observation's sign."""

    observation_space = Box(-1, 1, (1,), np.float32)

    def __init__(self, continuous=False):
        self.action_space = Box(0, 10, (1,), np.float32) if continuous else Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return np.array([self.sign], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        if isinstance(self.action_space, Box):
            reward = 1 - abs(action[0] - (5 + 3 * self.sign)) / 3
        else:
            reward = (action == 6) == (self.sign > 0)
        return np.zeros(1, np.float32), reward, True, False, {}


class Recorder(asyncrl.PPO):
    """Under `launcher=inline`, keeps each batch as the Loops made it."""

    batches: ClassVar[list] = []

    def update(self, batch, *args):
        self.batches.append(batch)
        return super().update(batch, *args)


def transitions(batches):
    """Each step's (obs, next_obs, terminated, truncated), for envs with one observed number."""
    return [
        row
        for b in batches
        for row in zip(
            *(x.T.ravel().tolist() for x in (b.obs, b.next_obs, b.terminated, b.truncated)),
            strict=True,
        )
    ]

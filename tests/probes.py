"""Envs whose right answers are known, and an algorithm that shows what it was given."""

import asyncio
import os
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import asyncrl
from asyncrl.data import concatenate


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


class Pixels(Counter):
    observation_space = Box(0, 255, (2, 36, 36), np.uint8)

    def obs(self):
        return self.np_random.integers(256, size=(2, 36, 36), dtype=np.uint8)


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


class Sampled(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, False, False, {}


def continuous(env):
    """A `Counter` or its like, with a Box of actions."""
    return type(f"Continuous{env.__name__}", (env,), {"action_space": Box(-1, 1, (1,), np.float32)})


def counted(length, start=0, ending="truncated"):
    """One episode of a `Counter`, as `[time, 1]`."""
    obs = np.arange(start, start + length + 1, dtype=np.float32).reshape(-1, 1, 1)
    last = np.arange(length)[:, None] == length - 1
    flags = {name: last & (name == ending) for name in ("terminated", "truncated")}
    ones = np.ones((length, 1), np.float32)
    return {"obs": obs[:-1], "action": ones, "reward": ones, "next_obs": obs[1:], **flags}


def algorithm_named(name):
    return next(getattr(asyncrl, x) for x in asyncrl.__all__ if x.lower() == name)


def replayed(name):
    """An off-policy algorithm, and a function that gives every row that it has trained on."""
    batches = []

    class Replayed(algorithm_named(name)):
        def update(self, batch, *args):
            batches.append(batch.map(lambda x: x.reshape(-1, *x.shape[2:])))
            return super().update(batch, *args)

    return Replayed, lambda: asyncrl.Batch(concatenate(batches))


class Signing(asyncrl.Loop):
    """Logs which actor it is in, if each has 16 Loops."""

    async def run_episode(self):
        await super().run_episode()
        self.log(f"actor_{self.index // 16}", 1)


class Quitting(asyncrl.Loop):
    async def run_episode(self):
        await self.step(await self.agent.act(await self.reset()))


class Recorder(asyncrl.PPO):
    """Under `launcher=inline`, keeps each batch as the Loops made it."""

    batches: ClassVar[list] = []

    def update(self, batch, *args):
        self.batches.append(batch)
        return super().update(batch, *args)


def trained(batches, field):
    """One field of every step that was trained on."""
    return np.concatenate([b[field][b.get("valid", b.version >= 0)] for b in batches])


def transitions(batches):
    """Each step's (obs, next_obs, terminated, truncated), for envs with one observed number."""
    fields = "obs", "next_obs", "terminated", "truncated"
    return list(zip(*(trained(batches, x).ravel().tolist() for x in fields), strict=True))


class Masked(gymnasium.Env):
    """Refuses illegal actions. The mask of a final observation is all zeros."""

    def __init__(self, where="info", multi=False):
        self.where, self.multi = where, multi
        self.action_space = MultiDiscrete([2, 3]) if multi else Discrete(5, start=1)
        parts = {"t": Discrete(4)} | ({"action_mask": MultiBinary(5)} if where == "obs" else {})
        self.observation_space = Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        assert self.mask[np.add(action, [0, 2]) if self.multi else action - 1].all()
        self.t += 1
        obs, info = self.show()
        return obs, float(np.sum(action)), False, self.t == 3, info

    def show(self):
        self.mask = np.zeros(5, np.int8)
        if self.t < 3:
            self.mask[self.np_random.integers([0, 2, 0], [2, 5, 5])] = 1
        mask = {"action_mask": self.mask}
        return ({"t": self.t} | mask, {}) if self.where == "obs" else ({"t": self.t}, mask)


class Lives(Counter):
    """Three lives of two steps, with a reward of 7 in each."""

    def __init__(self):
        super().__init__(6, "terminated")

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"lives": 3}

    def step(self, action):
        obs, _, terminated, truncated, _ = super().step(action)
        return obs, 7.0 * (self.t % 2), terminated, truncated, {"lives": 3 - self.t // 2}


def vector(env, mode="NextStep", kind="Sync", **kwargs):
    """The settings for a Gymnasium vector env of `env`."""
    cls = getattr(gymnasium.vector, f"{kind}VectorEnv")
    return {
        "factory": lambda num_envs: cls([lambda: env(**kwargs)] * num_envs, autoreset_mode=mode)
    }


MODES = ["NextStep", "SameStep", "Disabled"]

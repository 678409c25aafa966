"""The env, the Loop, the service and the algorithms of a soak. They cost little, and keep records.

They talk to the test through files in the current folder.
"""

import contextlib
import json
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import asyncrl

LOOPS_PER_ACTOR, EPISODE_STEPS = 2, 6


class Cue(gymnasium.Env):
    """It rewards the action that the observation's first number names.

    The next three numbers are random, so that no two steps are alike. The observation is large
    enough to reach a model server through shared memory.
    """

    observation_space, action_space = Box(0, 1, (512,), np.float32), Discrete(2)

    def __init__(self):
        self.unseeded = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        for order in Path("errors").iterdir():
            with contextlib.suppress(FileNotFoundError):
                order.unlink()
                raise OSError("the simulator broke")
        time.sleep(0.04)
        reward, self.steps = float(action == self.cue), self.steps + 1
        return self.observe(), reward, self.steps == EPISODE_STEPS, False, {}

    def observe(self):
        obs, self.cue = np.zeros(512, np.float32), self.unseeded.integers(2)
        obs[0], obs[1:4] = self.cue, self.unseeded.random(3)
        return obs


class Tab(asyncrl.Remote):
    episodes = 0

    @asyncrl.remote
    def add(self):
        self.episodes += 1

    def state_dict(self):
        return {"episodes": self.episodes}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class Tallying(asyncrl.Loop):
    """It tells the service of each episode, and logs which actor it is in."""

    async def run_episode(self):
        await super().run_episode()
        await self.services["tab"].add()
        self.log(f"actor-{self.index // LOOPS_PER_ACTOR}", 1)


class Ending(asyncrl.Callback):
    def on_batch(self, metrics):
        if Path("enough").exists():
            self.stop()


def check_rewards(batch):
    """A reward that was parted from its observation and its action would end the run."""
    assert (batch.action == batch.obs[..., 0]).eq(batch.reward > 0).all()


class CountingPPO(asyncrl.PPO):
    """Each rank writes down the steps that it trains on."""

    def prepare(self, model, batch):
        check_rewards(batch)
        attempt = Path("run/.live/heartbeat").read_text().split()[0]
        steps = [x.tobytes().hex() for x in batch.obs[..., 1:4].flatten(0, 1).numpy()]
        with Path(f"trained-{os.getpid()}").open("a") as file:
            print(json.dumps([time.time(), attempt, self.updates, steps]), file=file)
        return super().prepare(model, batch)


class CheckingDQN(asyncrl.DQN):
    def loss(self, model, batch):
        check_rewards(batch)
        return super().loss(model, batch)

"""The envs of the benchmarks. Peers import this too, so it does not import asyncrl."""

import asyncio
import math
import random
import time

import gymnasium

MEAN_WAIT = 0.020
SIGMA = 1.0


def wait(mean: float = MEAN_WAIT) -> float:
    return random.lognormvariate(math.log(mean) - SIGMA**2 / 2, SIGMA)


class SlowCartPole(gymnasium.Wrapper):
    """Each step blocks for a log-normal time, as a remote simulator would."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: int) -> tuple:
        time.sleep(wait())
        return self.env.step(action)


class AsyncSlowCartPole(SlowCartPole):
    async def step(self, action: int) -> tuple:
        await asyncio.sleep(wait())
        return self.env.step(action)

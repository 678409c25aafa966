"""The envs of the benchmarks. Peers import this too, so it does not import asyncrl."""

import asyncio
import math
import random
import time

import gymnasium

MEAN_WAIT = 0.020
SIGMA = 1.0
BUSY_SECONDS = 200e-6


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


class BusyCartPole(gymnasium.Wrapper):
    """Each step keeps a core busy for `BUSY_SECONDS`, which includes CartPole's own step."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: int) -> tuple:
        end = time.perf_counter() + BUSY_SECONDS
        result = self.env.step(action)
        while time.perf_counter() < end:
            pass
        return result

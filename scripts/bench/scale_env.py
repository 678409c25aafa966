"""The env of the workload `scale`."""

import asyncio
import os
from pathlib import Path

import gymnasium
import numpy as np

FRAMES, SIDE, ACTIONS, EPISODE_STEPS = 4, 84, 4, 8


class SleepingPixels(gymnasium.Env):
    """Each step sleeps. It shows its last frames, which are noise with one bright stripe.

    The action with the number of the newest frame's stripe earns 1.
    At its first step it makes a file in the folder `started`, to show that its actor is at work.
    """

    observation_space = gymnasium.spaces.Box(0, 255, (FRAMES, SIDE, SIDE), np.uint8)
    action_space = gymnasium.spaces.Discrete(ACTIONS)

    def __init__(self, sleep: float, started: str) -> None:
        self._sleep, self._started = sleep, Path(started)
        self._has_started = False

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._steps = 0
        self._frames = [self._next_frame()] * FRAMES
        return np.stack(self._frames), {}

    async def step(self, action: int) -> tuple:
        if not self._has_started:
            self._has_started = True
            (self._started / str(os.getpid())).touch()
        await asyncio.sleep(self._sleep)
        reward = float(action == self._stripe)
        self._steps += 1
        self._frames = [*self._frames[1:], self._next_frame()]
        return np.stack(self._frames), reward, self._steps == EPISODE_STEPS, False, {}

    def _next_frame(self) -> np.ndarray:
        self._stripe = self.np_random.integers(ACTIONS)
        frame = self.np_random.integers(64, size=(SIDE, SIDE), dtype=np.uint8)
        frame.reshape(ACTIONS, -1)[self._stripe] += 128
        return frame

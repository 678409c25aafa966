"""Small envs for the presets. `BitFlip` and `Reach` need hindsight, and `Recall` needs memory."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from asyncrl.data import Nest
from asyncrl.envs.contract import Info, StepResult


class BitFlip(gymnasium.Env[Nest, np.int64]):
    """Each action flips one bit. A step costs 1 unless it reaches the goal, which ends the episode.

    There are as many steps as bits (Andrychowicz et al. 2017).
    """

    def __init__(self, bits: int = 10) -> None:
        self.bits, self.action_space = bits, Discrete(bits)
        self.observation_space = Dict(
            achieved_goal=MultiBinary(bits), desired_goal=MultiBinary(bits)
        )

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Nest, Info]:
        super().reset(seed=seed)
        self._state = self._goal = self._draw()
        while np.array_equal(self._state, self._goal):
            self._goal = self._draw()
        self._steps = 0
        return self._obs(), {}

    def step(self, action: np.int64) -> StepResult:
        self._state[action] ^= 1
        self._steps += 1
        reached = bool(self.compute_terminated(self._state, self._goal, {}))
        out_of_time = self._steps == self.bits and not reached
        return self._obs(), reached - 1.0, reached, out_of_time, {"is_success": reached}

    def compute_terminated(self, achieved_goal: Nest, desired_goal: Nest, info: object) -> Nest:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Nest, desired_goal: Nest, info: object) -> Nest:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def _draw(self) -> np.ndarray:
        return self.np_random.integers(2, size=self.bits, dtype=np.int8)

    def _obs(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self._state.copy(), "desired_goal": self._goal.copy()}


class Reach(gymnasium.Env[Nest, np.ndarray]):
    """Move a point with inertia to a goal in a cube. Each of 50 steps costs 1 unless it is there.

    The goal is a ball that fills about a thousandth of the cube.
    """

    observation_space = Dict(
        {key: Box(-1, 1, (3,), np.float64) for key in ("achieved_goal", "desired_goal", "velocity")}
    )
    action_space = Box(-1, 1, (3,))

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Nest, Info]:
        super().reset(seed=seed)
        self._place, self._goal = self.np_random.uniform(-0.8, 0.8, (2, 3))
        self._velocity, self._steps = np.zeros(3), 0
        return self._obs(), {}

    def step(self, action: np.ndarray) -> StepResult:
        self._velocity = 0.5 * self._velocity + 0.1 * action
        self._place = (self._place + self._velocity).clip(-1, 1)
        self._steps += 1
        reward = float(self.compute_reward(self._place, self._goal, {}))
        return self._obs(), reward, False, self._steps == 50, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: Nest, desired_goal: Nest, info: object) -> Nest:
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.125) - 1.0

    def _obs(self) -> dict[str, np.ndarray]:
        goals = {"achieved_goal": self._place, "desired_goal": self._goal}
        return goals | {"velocity": self._velocity}


class Recall(gymnasium.Env[np.ndarray, np.int64]):
    """A cue is shown at the start only, and the last action earns 1 for matching it."""

    observation_space = Box(-1, 1, (2,), np.float32)
    action_space = Discrete(2)

    def __init__(self, length: int = 10) -> None:
        self.length = length

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Nest, Info]:
        super().reset(seed=seed)
        self._steps, self._cue = 0, int(self.np_random.integers(2))
        return np.array([2 * self._cue - 1, 0], np.float32), {}

    def step(self, action: np.int64) -> StepResult:
        self._steps += 1
        done = self._steps == self.length
        obs = np.array([0, self._steps / self.length], np.float32)
        return obs, float(done and action == self._cue), done, False, {}

"""Goal envs for hindsight."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from asyncrl.envs.tasks import BitFlip


class Walk(gymnasium.Env):
    """The goal is 18 moves away on a grid, and is drawn from within `spread` of one point."""

    observation_space = Dict(achieved_goal=Box(0, 11, (2,)), desired_goal=Box(0, 11, (2,)))
    action_space = Discrete(4)
    moves = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])

    def __init__(self, spread=0.0):
        self.spread = spread

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = 9 + self.np_random.uniform(-self.spread, self.spread, 2)
        self.place, self.t = np.zeros(2), 0
        return self.show(), {}

    def step(self, action):
        self.place, self.t = (self.place + self.moves[action]).clip(0, 11), self.t + 1
        there = bool(self.compute_terminated(self.place, self.goal, {}))
        return self.show(), there - 1.0, there, self.t == 30, {"is_success": there}

    def show(self):
        return {"achieved_goal": self.place, "desired_goal": self.goal}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (abs(achieved_goal - desired_goal) < 0.5).all(-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0


class PaidFlip(BitFlip):
    """It pays 1 at the goal and nothing before, so no return exceeds 1."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 1, *rest

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) + 1


def u_maze(**kwargs):
    import gymnasium_robotics

    gymnasium.register_envs(gymnasium_robotics)
    return gymnasium.make("PointMaze_UMaze-v3", continuing_task=False, **kwargs)


class Dials(gymnasium.Env):
    """Turn three dials of 8 marks to a code. A turn of one also turns the next one back.

    It pays 1 and ends at the code, and has no `compute_terminated`.
    """

    observation_space = Dict(achieved_goal=Box(0, 7, (3,)), desired_goal=Box(0, 7, (3,)))
    action_space = Discrete(6)
    turns = np.array([(1, -1, 0), (0, 1, -1), (0, 0, 1), (-1, 1, 0), (0, -1, 1), (0, 0, -1)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.marks, self.code = self.np_random.integers(8, size=(2, 3)).astype(np.float32)
        self.t = 0
        return {"achieved_goal": self.marks, "desired_goal": self.code}, {}

    def step(self, action):
        self.marks, self.t = (self.marks + self.turns[action]).clip(0, 7), self.t + 1
        reward = self.compute_reward(self.marks, self.code, {})
        obs = {"achieved_goal": self.marks, "desired_goal": self.code}
        return obs, reward, bool(reward), self.t == 40, {"is_success": bool(reward)}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0 * (achieved_goal == desired_goal).all(-1)


class Arm(gymnasium.Env):
    """Two joints bring a tip to within 8 cm of a point in a small patch, and hold it there."""

    observation_space = Dict(
        observation=Box(-np.pi, np.pi, (2,)),
        achieved_goal=Box(-100, 100, (2,)),
        desired_goal=Box(-100, 100, (2,)),
    )
    action_space = Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.angles, self.t = self.np_random.uniform(-0.5, 0.5, 2), 0
        self.goal = self.np_random.uniform([-5, 65], [5, 75])
        return self.show(), {}

    def step(self, action):
        self.angles, self.t = (self.angles + 0.2 * action).clip(-np.pi, np.pi), self.t + 1
        reward = self.compute_reward((obs := self.show())["achieved_goal"], self.goal, {})
        return obs, reward, False, self.t == 25, {"is_success": reward == 0}

    def show(self):
        tip = 50 * np.array(
            [np.cos(self.angles.cumsum()).sum(), np.sin(self.angles.cumsum()).sum()]
        )
        return {"observation": self.angles, "achieved_goal": tip, "desired_goal": self.goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 8) - 1.0


class Rooms(gymnasium.Env):
    """Go between two cells of a 9 by 9 grid, which a wall with one door cuts in two."""

    observation_space = Dict(achieved_goal=Box(0, 8, (2,)), desired_goal=Box(0, 8, (2,)))
    action_space = Discrete(4)
    cells = tuple((x, y) for x in range(9) for y in range(9) if x != 4 or y == 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.choice(self.cells, 2, replace=False)
        self.t = 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        if tuple(ahead := self.place + Walk.moves[action]) in self.cells:
            self.place = ahead
        self.t += 1
        there = self.compute_terminated(self.place, self.goal, {})
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        return obs, there - 1.0, there, self.t == 36, {"is_success": there}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.array_equal(achieved_goal, desired_goal)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0

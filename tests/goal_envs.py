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

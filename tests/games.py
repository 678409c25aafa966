"""PettingZoo envs whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

STEPS = {"A": range(1, 7), "B": range(1, 4), "C": range(5, 7)}


class Comings(ParallelEnv):
    """Each action earns 1. An observation is the agent's number and the steps so far."""

    def __init__(self, ending="terminated", fault=None, continuous=False):
        self.possible_agents, self.ending, self.fault = list(STEPS), ending, fault
        self.actions = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["A", "B"]
        return {agent: self.obs(agent) for agent in self.agents}, {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(map(self.actions.contains, actions.values()))
        self.t += 1
        self.agents = [agent for agent, steps in STEPS.items() if self.t + 1 in steps]
        self.agents += ["D"] * (self.fault == "stranger")
        ended = {agent: agent not in self.agents for agent in actions}
        shown = self.agents if self.ending == "silent" else [*actions, *self.agents]
        rewards = dict.fromkeys(actions, np.nan if self.fault == "nan" else 1)
        flags = [ended if self.ending == name else {} for name in ("terminated", "truncated")]
        return {agent: self.obs(agent) for agent in shown}, rewards, *flags, {}

    def obs(self, agent):
        return np.array(["ABCD".index(agent), self.t], np.float32)


class Turns(AECEnv):
    """x and o take 5 turns between them. A move earns the mover 1 and the other 10."""

    def __init__(self):
        self.possible_agents = ["x", "o"]

    def observation_space(self, agent):
        return Box(0, 9, (2,))

    def action_space(self, agent):
        return Discrete(3)

    def observe(self, agent):
        return np.array([agent == "o", self.t], np.float32)

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, ["x", "o"], "x"
        self.rewards, self._cumulative_rewards = ({"x": 0, "o": 0} for _ in range(2))
        self.terminations, self.truncations = ({"x": False, "o": False} for _ in range(2))
        self.show_masks()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action != self.t % 3
        self.t += 1
        self._cumulative_rewards[mover] = 0
        self.rewards = {agent: 1 if agent == mover else 10 for agent in self.agents}
        self._accumulate_rewards()
        self.terminations = dict.fromkeys(self.agents, self.t == 5)
        self.agent_selection = "xo"[self.t % 2]
        return self.show_masks()

    def show_masks(self):
        self.infos = {agent: {"action_mask": np.arange(3) != self.t % 3} for agent in self.agents}


class Opposites(ParallelEnv):
    """One step. Both see the same sign: `left` is paid for matching it, and `right` for not."""

    def __init__(self):
        self.possible_agents = ["left", "right"]

    def observation_space(self, agent):
        return Box(-1, 1, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.random = np.random.default_rng(seed) if seed is not None else self.random
        self.agents, self.sign = ["left", "right"], self.random.integers(2)
        return dict.fromkeys(self.agents, np.array([2 * self.sign - 1], np.float32)), {}

    def step(self, actions):
        rewards = {"left": actions["left"] == self.sign, "right": actions["right"] != self.sign}
        self.agents = []
        obs = dict.fromkeys(actions, np.zeros(1, np.float32))
        return obs, rewards, dict.fromkeys(actions, True), {}, {}

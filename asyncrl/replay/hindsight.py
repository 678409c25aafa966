"""Hindsight experience replay (Andrychowicz et al. 2017): the sampler that `replay.her` chooses."""

from typing import Any

import numpy as np

from asyncrl.data import Batch, assign, take
from asyncrl.errors import ConfigError, suggest
from asyncrl.replay import packed_info
from asyncrl.replay.goal_methods import METHODS, GoalMethod, method_of
from asyncrl.replay.reward_check import RewardCheck, may_change_rewards
from asyncrl.replay.sampler import Sampler, checked_share
from asyncrl.spaces import ACHIEVED, DESIRED

GOALS = ACHIEVED, DESIRED
_STRATEGIES = "future", "final", "episode"


class Hindsight(Sampler):
    """Gives `share` of the rows a goal that their episode reached, and the reward for that goal.

    `goal` is where in the episode it is from: a `future` step, the `final` one, or any of the
    `episode`. Transitions have one step, since the later actions were for another goal.
    What a step earned or ended by whatever its goal, such as a crash, stays with it.
    """

    def __init__(self, share: float = 0.8, goal: str = "future") -> None:
        self.share, self.goal = checked_share(share), goal
        if goal not in _STRATEGIES:
            raise ConfigError(
                f"replay.sampler.goal={goal} is not a valid choice. {suggest(goal, _STRATEGIES)}"
            )
        space = self.spaces.observation
        if not set(GOALS) <= getattr(space, "spaces", {}).keys():
            raise ConfigError(
                f"Hindsight needs a Dict observation with {' and '.join(GOALS)}, but the env has "
                f"{space}."
            )
        methods = {name: method_of(self.env, name) for name in METHODS}
        self._reward, self._terminated = (
            x and GoalMethod(x, name, self._kept_info) for name, x in methods.items()
        )
        if self._reward is None and type(self).rewards is Hindsight.rewards:
            raise ConfigError(
                "Hindsight needs the env's compute_reward(achieved_goal, desired_goal, info), but "
                "it has none."
            )
        self._check = RewardCheck(self._has_custom_loop or may_change_rewards(self.env))
        self._ends_at_goal: bool | None = None
        """Whether all of the steps that reached their own goal were terminal, once one has."""

    def sample(self, size: int) -> Batch:
        ids, weight = self.replay.draw(size, beta=self.beta)
        batch = Batch(self.replay.read(ids, 1), weight=weight)
        before, after = self.replay.extent(ids)
        least: Any = {"future": 0, "final": after, "episode": -before}[self.goal]
        reached = self.replay.shift(ids, self.np_random.integers(least, after + 1))
        changed = self.np_random.random(size) < self.share
        goals = take(self.replay.read(reached, 1).next_obs[ACHIEVED], changed)
        rest = self._check.rest(ids, batch.reward, self.shape_reward(self.rewards(batch)))
        ended_anyway = self._ended_anyway(batch)
        for obs in batch.obs, batch.next_obs:
            assign(obs[DESIRED], changed, goals)
        reward = self.shape_reward(self.rewards(batch)) + rest
        batch.reward = np.where(changed, reward, batch.reward).astype(np.float32)
        terminated = np.logical_or(self.terminations(batch), ended_anyway)
        batch.terminated = np.where(changed, terminated, batch.terminated)
        batch.discount = (self.algo.gamma * ~batch.terminated).astype(np.float32)
        batch.pop(packed_info.KEY, None)
        return batch

    def rewards(self, batch: Batch) -> np.ndarray:
        """The reward of each row, for the goal that it now has."""
        return self._reward(batch)

    def terminations(self, batch: Batch) -> np.ndarray:
        """Whether each row ends its episode, according to the env's `compute_terminated`.

        If the env has none, a row ends at its goal if the stored steps do, and otherwise as it did.
        """
        if self._terminated:
            return self._terminated(batch).astype(bool)
        return self._at_goal(batch) if self._ends_at_goal else batch.terminated

    def _ended_anyway(self, batch: Batch) -> np.ndarray:
        """The stored rows that were terminal for another reason than their goal."""
        if not self._terminated and self._ends_at_goal is not False:
            ended = batch.terminated[self._at_goal(batch)]
            self._ends_at_goal = bool(ended.all()) if ended.size else self._ends_at_goal
        if not batch.terminated.any():
            return batch.terminated
        return batch.terminated & np.logical_not(self.terminations(batch))

    def _at_goal(self, batch: Batch) -> np.ndarray:
        """The rows that earn as much as if their goal were just what they achieved."""
        exact = Batch(batch, next_obs=batch.next_obs | {DESIRED: batch.next_obs[ACHIEVED]})
        return self.rewards(batch) >= self.rewards(exact)

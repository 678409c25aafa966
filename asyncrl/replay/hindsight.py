"""Hindsight experience replay (Andrychowicz et al. 2017)."""

from typing import Any

import numpy as np

from asyncrl.data import Batch, assign, take
from asyncrl.errors import ConfigError, suggest
from asyncrl.replay.sampler import Sampler, checked_share

ACHIEVED, DESIRED = GOALS = "achieved_goal", "desired_goal"
_STRATEGIES = "future", "final", "episode"


class Hindsight(Sampler):
    """Gives `share` of the rows a goal that their episode reached, and the reward for that goal.

    `goal` is where in the episode it is from: a `future` step, the `final` one, or any of the
    `episode`. Transitions have one step, since the later actions were for another goal.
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
        self._reward, self._terminated = map(self._method, ("compute_reward", "compute_terminated"))
        if self._reward is None and type(self).rewards is Hindsight.rewards:
            raise ConfigError(
                "Hindsight needs the env's compute_reward(achieved_goal, desired_goal, info), but "
                "it has none."
            )

    def sample(self, size: int) -> Batch:
        ids, weight = self.replay.draw(size, beta=self.beta)
        batch = Batch(self.replay.read(ids, 1), weight=weight)
        before, after = self.replay.extent(ids)
        least: Any = {"future": 0, "final": after, "episode": -before}[self.goal]
        reached = self.replay.shift(ids, self.np_random.integers(least, after + 1))
        changed = self.np_random.random(size) < self.share
        goals = take(self.replay.read(reached, 1).next_obs[ACHIEVED], changed)
        for obs in batch.obs, batch.next_obs:
            assign(obs[DESIRED], changed, goals)
        reward = self.shape_reward(self.rewards(batch)).astype(np.float32)
        odd = ~changed & ~np.isclose(reward, batch.reward, 1e-3, 1e-4)
        if len(set(ids[odd])) > 1 + size // 100:  # Rounding may move a goal over a threshold.
            raise ValueError(
                f"A stored reward is {batch.reward[odd][0]:g}, but compute_reward gives "
                f"{reward[odd][0]:g} for its goal. If a wrapper or the Loop changes rewards or "
                "goals, subclass asyncrl.Hindsight and override rewards(batch) to match."
            )
        batch.reward = np.where(changed, reward, batch.reward)
        batch.terminated = np.where(changed, self.terminations(batch), batch.terminated)
        batch.discount = (self.algo.gamma * ~batch.terminated).astype(np.float32)
        return batch

    def rewards(self, batch: Batch) -> np.ndarray:
        """Of each row, for the goal that it now has."""
        return self._ask(self._reward, batch)

    def terminations(self, batch: Batch) -> np.ndarray:
        """By the env's `compute_terminated`. If it has none, a row ends as it did."""
        if self._terminated is None:
            return batch.terminated
        return self._ask(self._terminated, batch, broadcast=True).astype(bool)

    def _method(self, name: str) -> Any:
        env = getattr(self.env, "envs", [self.env])[0]
        if hasattr(env, "has_wrapper_attr"):
            return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
        return getattr(env, name, None)

    def _ask(self, method: Any, batch: Batch, broadcast: bool = False) -> np.ndarray:
        """Each row's `info` is its `extras`. A task that never ends says so with one False."""
        rows, extras = len(batch.reward), batch.get("extras") or {}
        infos = np.array([take(extras, i) for i in range(rows)] if extras else [{}] * rows)
        result = np.asarray(method(batch.next_obs[ACHIEVED], batch.next_obs[DESIRED], infos))
        if broadcast and result.shape == () and not result:
            return np.zeros(rows)
        if result.shape != (rows,):
            raise ValueError(
                f"{method.__name__} must take a row for each of {rows} goals and give a value for "
                f"each, but gave the shape {list(result.shape)}. Reduce over axis=-1 only."
            )
        return result

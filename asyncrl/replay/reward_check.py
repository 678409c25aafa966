"""Checks, for `Hindsight`, the part of each stored reward that the env's `compute_reward` does not
explain. That part, such as a crash's penalty, is kept when the goal changes."""

import math

import gymnasium
import numpy as np
from gymnasium import wrappers

_ENOUGH_STEPS = 5
"""How many steps must differ. Fewer may differ by chance, or through rounding near a threshold."""
_KEEP_REWARDS = (
    gymnasium.ActionWrapper,
    gymnasium.ObservationWrapper,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeLimit,
)


def may_change_rewards(env: object) -> bool:
    """Whether the env has a wrapper of a kind that can change rewards."""
    if isinstance(env, gymnasium.vector.VectorWrapper):
        return True
    env = getattr(env, "envs", [env])[0]
    while isinstance(env, _KEEP_REWARDS):
        env = env.env
    return isinstance(env, gymnasium.Wrapper)


class RewardCheck:
    """Raises if the unexplained part seems to depend on the goal, as keeping it is then wrong."""

    def __init__(self, reshaped: bool) -> None:
        """If `reshaped`, a wrapper or the Loop may have changed the env's rewards."""
        self._reshaped = reshaped
        self._differing: set[int] = set()
        self._worst_differing, self._best_equal = math.inf, -math.inf

    def rest(self, ids: np.ndarray, stored: np.ndarray, computed: np.ndarray) -> np.ndarray:
        """What each stored reward has beyond the computed one."""
        differs = ~np.isclose(computed, stored, 1e-3, 1e-4)
        rest = np.where(differs, stored - computed, 0)
        self._best_equal = computed[~differs].max(initial=self._best_equal)
        self._worst_differing = computed[differs].min(initial=self._worst_differing)
        if len(self._differing) < _ENOUGH_STEPS:
            self._differing.update(ids[differs].tolist())
        if len(self._differing) >= _ENOUGH_STEPS and differs.any():
            only_near_goals = self._worst_differing > self._best_equal > -math.inf
            usual = len(set(ids[differs].tolist())) >= _ENOUGH_STEPS and differs.mean() > 0.5
            if only_near_goals or (usual and (self._reshaped or _follows(rest, computed))):
                raise ValueError(
                    f"A stored reward is {stored[differs][0]:g}, but compute_reward gives "
                    f"{computed[differs][0]:g} for its goal, and the difference may depend on the "
                    "goal. If the env, a wrapper or the Loop changes rewards or goals, subclass "
                    "asyncrl.Hindsight and override rewards(batch) to match."
                )
        return rest


def _follows(rest: np.ndarray, computed: np.ndarray) -> bool:
    """Whether the rest is almost a linear function of the computed reward, and not constant."""
    return min(rest.std(), computed.std()) > 1e-4 and abs(np.corrcoef(rest, computed)[0, 1]) > 0.99

"""An envpool as a Stable-Baselines3 `VecEnv`, which resets in the step that ends an episode."""

from typing import Any

import envpool
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor


class _Pool(VecEnv):
    def __init__(self, name: str, count: int, seed: int) -> None:
        self.pool = envpool.make_gymnasium(name, num_envs=count, seed=seed)
        super().__init__(count, self.pool.observation_space, self.pool.action_space)

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send(actions)

    def step_wait(self) -> tuple:
        obs, reward, terminated, truncated, _ = self.pool.recv()
        infos: list[dict[str, Any]] = [{} for _ in obs]
        ended = np.flatnonzero(terminated | truncated)
        for i in ended:
            infos[i] = {"terminal_observation": obs[i].copy(), "TimeLimit.truncated": truncated[i]}
        if len(ended):
            obs[ended] = self.pool.reset(ended)[0]
        return obs, reward, terminated | truncated, infos

    def get_attr(self, *args: Any, **kwargs: Any) -> list:
        return [None] * self.num_envs

    set_attr = env_method = env_is_wrapped = close = get_attr


def pool_env(name: str, count: int, seed: int) -> VecEnv:
    return VecMonitor(_Pool(name, count, seed))

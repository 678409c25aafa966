"""Vector envs that take and return torch tensors."""

from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from asyncrl.data import Nest, leaves, map_nest
from asyncrl.envs.pools import autoreset_mode
from asyncrl.errors import ConfigError

FINAL = "final_obs"


def device_of(env: Any) -> str | None:
    """The device of an env of tensors, which a reset shows. It is None for any other env."""
    stock = isinstance(env, SyncVectorEnv | AsyncVectorEnv) or hasattr(env, "all_env_ids")
    if stock or not (hasattr(env, "num_envs") and hasattr(env, "single_action_space")):
        return None
    result = env.reset(seed=0)
    found = leaves(_plain(result[0] if isinstance(result, tuple) else result))
    return next((str(x.device) for _, x in found if isinstance(x, torch.Tensor)), None)


def _plain(obs: Nest) -> Nest:
    """A TensorDict as a dict."""
    return {key: _plain(x) for key, x in obs.items()} if hasattr(obs, "items") else obs


class TensorEnv:
    """Gives copies of an env's answers, since a simulator writes each step into the same tensors.

    Unless its metadata says otherwise it resets in the step that ends an episode, as Isaac Lab
    does. With no `info["final_obs"]`, the final observation is taken to be the one before.
    """

    def __init__(self, env: Any, device: str) -> None:
        self.env, self.device = env, torch.device(device)
        declared = autoreset_mode(env)
        if (mode := AutoresetMode(declared or AutoresetMode.SAME_STEP)) is AutoresetMode.DISABLED:
            raise ConfigError("An env of tensors must reset its rows by itself.")
        self.resets_on_step = mode is AutoresetMode.NEXT_STEP

    def reset(self, seed: int | None, options: object = None) -> tuple[Nest, Nest]:
        obs, info = self.env.reset(seed=seed, **{} if options is None else {"options": options})
        self._latest = _copied(obs)
        return self._latest, info

    def step(self, action: Nest) -> tuple[Nest, ...]:
        """What a vector env gives, and then the observations with the final ones in their rows."""
        action = map_nest(lambda x: x.to(self.device, copy=True), action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        before, self._latest = self._latest, _copied(obs)
        reward, terminated, truncated = (
            self._column(x, name).to(kind, copy=True)
            for x, name, kind in [
                (reward, "reward", torch.float32),
                (terminated, "terminated", torch.bool),
                (truncated, "truncated", torch.bool),
            ]
        )
        final, done = self._latest, terminated | truncated
        if not self.resets_on_step:
            last = before if info.get(FINAL) is None else _plain(info[FINAL])
            final = map_nest(lambda x, y: where_rows(done, x, y), last, final)
        return self._latest, reward, terminated, truncated, info, final

    def _column(self, values: Nest, name: str) -> torch.Tensor:
        column = torch.as_tensor(values, device=self.device)
        if column.shape != (self.env.num_envs,):
            raise ValueError(f"The env's {name} has shape {list(column.shape)}, not a row per env.")
        return column


def where_rows(rows: torch.Tensor, chosen: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    return torch.where(rows.view(-1, *[1] * (others.ndim - 1)), chosen, others)


def _copied(obs: Nest) -> Nest:
    return map_nest(lambda x: x.detach().clone(), _plain(obs))


class ThroughNumpy(VectorEnv):
    """An env of tensors as a Gymnasium vector env of arrays, for evaluation and for actors."""

    def __init__(self, env: Any, device: str) -> None:
        self.env, self.tensors, self.num_envs = env, TensorEnv(env, device), env.num_envs
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        mode = AutoresetMode.NEXT_STEP if self.tensors.resets_on_step else AutoresetMode.SAME_STEP
        self.metadata = {**getattr(env, "metadata", {}), "autoreset_mode": mode}

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: object = None) -> Nest:
        return as_arrays(self.tensors.reset(seed, options))

    def step(self, actions: Nest) -> Nest:
        *result, info, final = as_arrays(self.tensors.step(map_nest(torch.as_tensor, actions)))
        return *result, info | {FINAL: final}

    def render(self) -> Any:
        frames = as_arrays(self.env.render())
        return [frames] if np.ndim(frames) == 3 else frames

    def close_extras(self, **_: object) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def as_arrays(nest: Nest) -> Nest:
    return map_nest(lambda x: x.numpy(force=True) if isinstance(x, torch.Tensor) else x, nest)

"""Lets the backends present an env of `gym` 0.26 or earlier as a Gymnasium env."""

from typing import Any

import gymnasium
from gymnasium import spaces

from asyncrl.data import Nest
from asyncrl.envs.contract import Info, StepResult
from asyncrl.errors import ConfigError
from asyncrl.naming import parameters_of


class OldGym(gymnasium.Env[Nest, Nest]):
    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = _convert(env.observation_space)
        self.action_space = _convert(env.action_space)
        self.render_mode = "rgb_array"
        fps = getattr(env, "metadata", {}).get("render_fps", 30)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        # The innermost env is asked, because gym's wrappers pass any keywords on.
        self._seeds_on_reset = "seed" in parameters_of(getattr(env, "unwrapped", env).reset)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Nest, Info]:
        kwargs = {} if options is None else {"options": options}
        if seed is not None and self._seeds_on_reset:
            kwargs["seed"] = seed
        elif seed is not None and hasattr(self.env, "seed"):
            self.env.seed(seed)
        result = self.env.reset(**kwargs)
        pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        # An observation can itself be a pair that ends in a dict.
        return result if pair and not self._fits(result) else (result, {})

    def step(self, action: Nest) -> StepResult:
        result = self.env.step(action)
        if len(result) != 4:
            return result
        obs, reward, done, info = result
        truncated = bool(done and info.get("TimeLimit.truncated"))
        return obs, reward, done and not truncated, truncated, info

    def render(self) -> Nest:
        by_argument = "mode" in parameters_of(getattr(self.env, "unwrapped", self.env).render)
        return self.env.render(mode="rgb_array") if by_argument else self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _fits(self, pair: tuple[Nest, Info]) -> bool:
        space = self.observation_space
        last = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        return isinstance(last, spaces.Dict) and last.keys() == pair[1].keys()


def _convert(space: Any) -> gymnasium.Space[Nest]:
    if isinstance(space, gymnasium.Space):
        return space
    kinds = {cls.__name__ for cls in type(space).__mro__}
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple(map(_convert, space.spaces))
    if "Dict" in kinds:
        return spaces.Dict([(key, _convert(child)) for key, child in space.spaces.items()])
    raise ConfigError(
        f"gym's {type(space).__name__} spaces are not supported. Wrap the env so that it uses "
        "Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
    )

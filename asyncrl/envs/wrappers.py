"""Applies the wrappers that the `env` settings ask for to each env that `EnvSource` makes."""

import inspect
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.spaces import Box

from asyncrl.data import Nest
from asyncrl.envs import masks
from asyncrl.envs.backends import AnyEnv, Backend, Control
from asyncrl.envs.config import EnvConfig
from asyncrl.envs.contract import Info, StepResult
from asyncrl.errors import ConfigError
from asyncrl.extras import require

_WRAPPING = ("wrappers", "frame_skip", "pixels", "resize", "frame_stack")
_BY_ENVPOOL_FOR_ATARI = ("frame_skip", "resize", "frame_stack")


class Scorekeeper(gymnasium.Wrapper[Nest, Nest, Nest, Nest]):
    """Adds up the env's own rewards for the score, beneath user wrappers that may change them."""

    earned = 0.0

    def step(self, action: Nest) -> StepResult:
        result: Any = self.env.step(action)
        self.earned += result[1]
        return result

    def take(self) -> float:
        earned, self.earned = self.earned, 0.0
        return float(earned)


class MaskInInfo(gymnasium.Wrapper[Nest, Nest, Nest, Nest]):
    """Puts the result of an env's `action_masks()`, which sb3-contrib calls, in its `info`."""

    def reset(self, **arguments: Any) -> tuple[Nest, Info]:
        obs, info = self.env.reset(**arguments)
        return obs, self._with_mask(info)

    def step(self, action: Nest) -> tuple[Nest, ...]:
        *rest, info = self.env.step(action)
        return *rest, self._with_mask(info)

    def _with_mask(self, info: Info) -> Info:
        return {masks.KEY: self.env.get_wrapper_attr("action_masks")(), **info}


def wrap(env: AnyEnv, backend: Backend) -> tuple[AnyEnv, Scorekeeper | None]:
    """Wrap in the order of `_WRAPPING`, leaving out what the backend has already done."""
    config, keeper = backend.config, None
    asked = [key for key in _WRAPPING if getattr(config, key)]
    if isinstance(env, gymnasium.vector.VectorEnv):
        built_in = _BY_ENVPOOL_FOR_ATARI if backend.atari else ()
        _refuse([key for key in asked if key not in built_in], "a vector")
        return env, None
    if not isinstance(env, gymnasium.Env) or inspect.iscoroutinefunction(env.unwrapped.step):
        _refuse(asked, "an async or non-Gymnasium")
        return env, None
    if config.wrappers:
        env = keeper = Scorekeeper(env)
    for wrapper in config.wrappers:
        env = wrapper.cls(env, **wrapper.kwargs)
    if config.action_mask and env.has_wrapper_attr("action_masks"):
        env = MaskInInfo(env) if callable(env.get_wrapper_attr("action_masks")) else env
    if not backend.atari:
        env = _skip_and_draw(env, config, draws=isinstance(backend, Control))
    if (stack := config.frame_stack or (4 if backend.atari else 1)) > 1:
        env = wrappers.FrameStackObservation(env, stack)
    return env, keeper


def _skip_and_draw(env: AnyEnv, config: EnvConfig, draws: bool) -> AnyEnv:
    if (config.frame_skip or 1) > 1 and (config.wrappers or not draws):
        env = wrappers.RepeatAction(env, config.frame_skip or 1)
    if config.pixels and draws:
        return env
    if config.pixels:
        if env.render_mode != "rgb_array":
            raise ConfigError("env.pixels needs an env with render_mode='rgb_array'.")
        env = wrappers.AddRenderObservation(env)
    if size := config.resize or (config.pixels and [84, 84]):
        space = env.observation_space
        image = isinstance(space, Box) and space.dtype == "uint8" and len(space.shape) in (2, 3)
        if not image:
            raise ConfigError(f"env.resize takes [height,width] and needs images, but got {space}.")
        require("cv2", "env.resize")
        env = wrappers.ResizeObservation(env, (size[0], size[1]))
    return env


def _refuse(keys: list[str], kind: str) -> None:
    if keys:
        raise ConfigError(
            f"env.{keys[0]} cannot be applied to {kind} env. Use env.backend=gymnasium, "
            "or do it inside your factory."
        )

"""The wrappers that the config asks for."""

import inspect
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.spaces import Box

from asyncrl.data import Nest
from asyncrl.envs.backends import AnyEnv, Backend, Control
from asyncrl.envs.config import EnvConfig
from asyncrl.errors import ConfigError
from asyncrl.extras import require

_WRAPPING = ("wrappers", "frame_skip", "pixels", "resize", "frame_stack")
_BY_ENVPOOL_FOR_ATARI = ("frame_skip", "resize", "frame_stack")


class Scorekeeper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Beneath the user's wrappers, it sees the rewards that they may go on to change."""

    earned = 0.0

    def step(self, action: Nest) -> tuple[Any, ...]:
        result: Any = self.env.step(action)
        self.earned += result[1]
        return result

    def take(self) -> float:
        earned, self.earned = self.earned, 0.0
        return float(earned)


def wrap(env: AnyEnv, backend: Backend) -> tuple[Any, Scorekeeper | None]:
    """In the order of `_WRAPPING`, leaving out what the backend has already done."""
    config, keeper = backend.config, None
    asked = [key for key in _WRAPPING if getattr(config, key)]
    if isinstance(env, gymnasium.vector.VectorEnv):
        _refuse(
            [x for x in asked if not (backend.atari and x in _BY_ENVPOOL_FOR_ATARI)], "a vector"
        )
        return env, None
    if not isinstance(env, gymnasium.Env) or inspect.iscoroutinefunction(env.unwrapped.step):
        _refuse(asked, "an async or non-Gymnasium")
        return env, None
    if config.wrappers:
        env = keeper = Scorekeeper(env)
    for wrapper in config.wrappers:
        env = wrapper.cls(env, **wrapper.kwargs)
    if not backend.atari:
        env = _skip_and_draw(env, config, draws=isinstance(backend, Control))
    if (stack := config.frame_stack or (4 if backend.atari else 1)) > 1:
        env = wrappers.FrameStackObservation(env, stack)
    return env, keeper


def normalizes(env: AnyEnv) -> bool:
    """Whether a wrapper keeps running statistics of the observations, which are not saved."""
    kinds = wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation
    while isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        if isinstance(env, kinds) and env.update_running_mean:
            return True
        env = env.env
    return False


def _skip_and_draw(env: AnyEnv, config: EnvConfig, draws: bool) -> Any:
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
        if not image or len(size) != 2:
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

"""Makes the envs of a run, in whichever process needs them."""

import asyncio
import dataclasses
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gymnasium

from asyncrl.envs.config import EnvConfig
from asyncrl.errors import ConfigError, suggest
from asyncrl.naming import check_arguments, name_of, parameters_of
from asyncrl.spaces import Spaces


class EnvSource:
    """Travels by cloudpickle with the env's spec, so that ids registered in a script work."""

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self.max_steps = config.max_steps
        if config.id is not None and config.factory is not None:
            raise ConfigError("env.id and env.factory are both set. Keep one.")
        if config.factory is not None:
            self.name = name_of(config.factory)
            check_arguments(config.factory, self._kwargs(0), "env.kwargs")
        elif config.id is not None:
            self.name = config.id
            # Loops keep to the order of reset and step themselves.
            self._spec = dataclasses.replace(_find_spec(config.id), order_enforce=False)
        else:
            raise ConfigError("No env is set. Add env=cartpole, env.id=ID or env.factory=PATH.")

    def make(self, index: int) -> Any:
        if self.config.factory is not None:
            return self.config.factory(**self._kwargs(index))
        env = gymnasium.make(self._spec, disable_env_checker=True, **self.config.kwargs)
        if inspect.iscoroutinefunction(env.unwrapped.step):
            # Gymnasium's wrappers cannot await, so the time limit becomes ours to keep.
            self.max_steps = self.config.max_steps or getattr(env.spec, "max_episode_steps", None)
            return env.unwrapped
        return env

    def probe(self) -> Spaces:
        """Make one env to learn its spaces, and refuse those that cannot be trained on."""
        try:
            env = self.make(0)
        except (gymnasium.error.Error, ImportError) as error:
            raise ConfigError(f"{self.name} cannot be made: {error}") from None
        except TypeError as error:
            if not re.search(r"unexpected keyword|required .* argument", str(error)):
                raise
            raise ConfigError(f"{self.name} does not fit env.kwargs: {error}") from None
        try:
            spaces = self.spaces_of(env)
            spaces.check(self.name)
        finally:
            _close(env)
        return spaces

    def spaces_of(self, env: Any) -> Spaces:
        needed = ["observation_space", "action_space", "reset", "step"]
        if missing := [name for name in needed if not hasattr(env, name)]:
            raise ConfigError(
                f"{self.name} gave a {type(env).__name__} with no {missing[0]}. "
                "It must give a Gymnasium env."
            )
        return Spaces(env.observation_space, env.action_space)

    def _kwargs(self, index: int) -> dict[str, Any]:
        assert self.config.factory
        numbered = "index" in parameters_of(self.config.factory)
        return ({"index": index} if numbered else {}) | self.config.kwargs


def _find_spec(name: str) -> Any:
    try:
        # Unlike gymnasium.spec, this is what `make` uses: it takes `module:id` and no version.
        return gymnasium.envs.registration._find_spec(name)
    except ImportError as error:
        raise ConfigError(f"env.id={name} cannot be imported: {error}") from None
    except (gymnasium.error.Error, ValueError):
        raise ConfigError(
            f"Unknown env id {name}. {suggest(name.rpartition(':')[2], gymnasium.registry)} "
            "For an id that a module registers, write module:id."
        ) from None


def _close(env: Any) -> None:
    if inspect.iscoroutine(closing := env.close() if hasattr(env, "close") else None):
        with ThreadPoolExecutor(1) as thread:  # This one may be a notebook's, with a running loop.
            thread.submit(asyncio.run, closing).result()

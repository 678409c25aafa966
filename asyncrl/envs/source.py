"""`EnvSource` makes the envs of a run from the `env` settings. Planning calls `probe` once to learn
what kind of env it is. The source is then sent to the actors, which call `make`."""

import asyncio
import contextlib
import inspect
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Text
from gymnasium.vector import VectorEnv

from asyncrl.data import Nest
from asyncrl.envs.backends import AnyEnv, EnvPool, EnvRequest, choose_backend
from asyncrl.envs.changes import members_of
from asyncrl.envs.config import EnvConfig
from asyncrl.envs.games import is_game
from asyncrl.envs.keys import ObservedKeys
from asyncrl.envs.pools import Pool, split
from asyncrl.envs.tensors import ThroughNumpy, device_of
from asyncrl.envs.wrapper_state import WrapperState, check_reachable
from asyncrl.envs.wrappers import Scorekeeper, wrap
from asyncrl.errors import ConfigError
from asyncrl.rpc.worker import OwnLoop
from asyncrl.spaces import TEXT, Spaces


class EnvSource:
    def __init__(self, config: EnvConfig, keys: ObservedKeys | None = None) -> None:
        self.config, self.keys = config, keys or ObservedKeys()
        self.backend = choose_backend(config)
        self.name = self.backend.name
        atari = self.backend.atari
        self.clip_reward = atari if config.clip_reward is None else config.clip_reward
        self.life_terminal = atari if config.life_terminal is None else config.life_terminal
        self.notes: list[str] = []
        self.vector = False
        """Whether it is a vector env. This and the attributes below are known after `probe`."""
        self.fixed_width: int | None = None
        """The size of a vector env, if the run cannot choose it."""
        self.agents: dict[Any, Spaces] = {}
        """The spaces of each agent, if the env has several."""
        self.tensors: str | None = None
        """The device of an env of tensors."""
        self.text = False
        self.is_async = False
        self.stateful = False
        """Whether its wrappers may have state to save."""
        self.code: list[tuple[str, str]] = []
        """The module and the name of each class or function that makes the env."""
        self.members: dict[str, bool] = {}
        """The attributes of the env that callbacks can reach, if `probe` was asked for them."""
        self._probed = False
        self._folder = Path.cwd()
        self._moves = False
        """Whether its code changes the current folder. Each env then starts where the first did."""

    def make(self, request: EnvRequest) -> tuple[AnyEnv, Scorekeeper | None]:
        if self._moves:
            os.chdir(self._folder)
        env = self.backend.make(request)
        if not self._probed:
            self.tensors, self._probed = device_of(env), True
        return wrap(ThroughNumpy(env, self.tensors) if self.tensors else env, self.backend)

    def closed_env(self) -> AnyEnv:
        """An env that has been closed, for a sampler to call methods such as `compute_reward`."""

        def make() -> AnyEnv:
            env, _ = self.make(EnvRequest(0))
            _finish(env.close() if hasattr(env, "close") else None)
            return env.env if self.tensors else env

        with contextlib.chdir(Path.cwd()):
            return OwnLoop().call(make)

    def shape_reward(self, reward: Nest) -> Nest:
        """Scale and clip a reward for training. The score counts the reward unchanged."""
        scaled = reward * self.config.reward_scale
        if not self.clip_reward:
            return scaled
        return np.clip(scaled, -1, 1) if isinstance(scaled, float) else scaled.clip(-1, 1)

    def make_pools(self, request: EnvRequest, groups: int) -> list[Pool]:
        """`groups` vector envs of `request.width`, numbered on from `request.number`."""
        if isinstance(self.backend, EnvPool) and "batch_size" in self.config.kwargs:
            return split(self.make(request._replace(width=request.width * groups))[0])
        offsets = range(0, groups * request.width, request.width)
        requests = [
            request._replace(number=request.number + i, seed=request.seed + i) for i in offsets
        ]
        return [pool for each in requests for pool in split(self.make(each)[0])]

    def probe(self, home: Path, render: bool = False, members: bool = False) -> Any:
        """Make one env to learn its spaces, and refuse what cannot be trained on.

        `home` was the current folder before any of the user's code was imported.
        """
        return OwnLoop().call(self._probe, home, render, members)

    def _probe(self, home: Path, render: bool, members: bool) -> Any:
        try:
            env, _ = self.make(EnvRequest(0, render=render))
        except (gymnasium.error.Error, ImportError) as error:
            raise ConfigError(f"{self.name} cannot be made: {error}") from None
        except TypeError as error:
            if not re.search(r"unexpected keyword|required .* argument", str(error)):
                raise
            raise ConfigError(f"{self.name} does not fit env.kwargs: {error}") from None
        self._moves = {self._folder, Path.cwd()} != {home}
        try:
            if isinstance(env, VectorEnv):
                self._learn_vector(env)
            spaces = self.spaces_of(env)
            if is_game(env):
                self._learn_game(spaces)
            elif spaces is TEXT:
                self.text = True
            else:
                spaces.check(self.name)
            self._learn_kind(env)
            if members:
                self.members = members_of(env)
            if render:
                self._check_draws(env)
        finally:
            _finish(env.close() if hasattr(env, "close") else None)
        return spaces

    def spaces_of(self, env: AnyEnv) -> Any:
        """The env's `Spaces`, or for a multi-agent env a dict with those of each agent."""
        if is_game(env):
            if not getattr(env, "possible_agents", None):
                raise ConfigError(f"{self.name} must list its agents in possible_agents.")
            agents = env.possible_agents
            return {x: Spaces(self.keys.of_agent(env, x), env.action_space(x)) for x in agents}
        if isinstance(env, VectorEnv):
            return Spaces(self.keys.narrow(env.single_observation_space), env.single_action_space)
        needed = ["observation_space", "action_space", "reset", "step"]
        if missing := [name for name in needed if not hasattr(env, name)]:
            raise ConfigError(
                f"{self.name} gave a {type(env).__name__} with no {missing[0]}. "
                "It must give a Gymnasium env."
            )
        if isinstance(env.action_space, Text):
            return TEXT
        return Spaces(self.keys.narrow(env.observation_space), env.action_space)

    def frames_per_second(self, env: AnyEnv) -> float:
        """The frame rate of a video that has a frame for each step."""
        if self.backend.atari:
            return 60 / (self.config.frame_skip or 4)
        rate = getattr(env, "metadata", {}).get("render_fps") or 30
        return rate / (self.config.frame_skip or 1)

    def _learn_kind(self, env: AnyEnv) -> None:
        check_reachable(env)
        base = getattr(env, "unwrapped", env)
        self.stateful = bool(WrapperState(env))
        methods = (getattr(x, name, None) for x in (env, base) for name in ("reset", "step"))
        self.is_async = any(map(inspect.iscoroutinefunction, methods))
        makers: Any = type(base), self.config.factory, *(x.cls for x in self.config.wrappers)
        self.code = [(x.__module__, x.__qualname__) for x in makers if hasattr(x, "__qualname__")]
        unwrappable = self.is_async or not isinstance(env, gymnasium.Env) or self.vector
        if unwrappable and callable(getattr(base, "action_masks", None)):
            self.notes.append("action_masks() is not called. Put the mask in info['action_mask'].")

    def _check_draws(self, env: AnyEnv) -> None:
        pool = split(env)[0] if self.vector else None
        _finish(pool.reset(0) if pool else env.reset())
        try:
            frame = _finish((pool or env).render())
        except Exception as error:
            frame = error
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] == 3):
            raise ConfigError(
                f"A video needs an RGB image from render(), but {self.name} gave {frame!r:.300}. "
                "An env of your own must take render_mode='rgb_array'. With no screen, MuJoCo "
                "needs OSMesa: apt install libosmesa6."
            )
        if frame.dtype.kind == "f" and 0 < frame.max() <= 1:
            raise ConfigError(
                f"A video needs pixels from 0 to 255, but those of {self.name} are at most 1, so "
                "it would be black. Give a uint8 image from render()."
            )

    def _learn_game(self, agents: dict[Any, Spaces]) -> None:
        self.agents = agents
        for agent, spaces in agents.items():
            spaces.check(f"{agent} of {self.name}")
        if self.life_terminal:
            raise ConfigError("env.life_terminal is for envs with one agent. Remove it.")

    def _learn_vector(self, env: AnyEnv) -> None:
        self.vector = True
        split(env)
        if self.config.max_steps and not self.backend.limits_steps:
            raise ConfigError("env.max_steps cannot cut a vector env short. Set its own limit.")
        if isinstance(self.backend, EnvPool):
            self.fixed_width = self.config.kwargs.get("batch_size")
        elif not self.backend.takes_width:
            self.fixed_width = env.num_envs
            if len(split(env)) > 1:
                raise ConfigError("For async envpool, use env.backend=envpool and not a factory.")


def _finish(result: Any) -> Any:
    """The result of a call that may have been to an `async def`."""
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as thread:  # This one may be a notebook's, with a running loop.
        return thread.submit(asyncio.run, result).result()

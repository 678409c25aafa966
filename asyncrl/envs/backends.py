"""One class for each library that makes envs, chosen by `env.backend`. `EnvSource` makes a Backend,
which checks the env's id at once, and sends it to the processes that call `make`."""

import contextlib
import ctypes.util
import dataclasses
import importlib.util
import inspect
import os
import sys
import warnings
from typing import Any, NamedTuple

import gymnasium

from asyncrl import seeds
from asyncrl.envs.config import EnvConfig
from asyncrl.envs.dm_control import ControlEnv
from asyncrl.envs.old_gym import OldGym
from asyncrl.envs.openspiel import OpenSpielEnv, load_game
from asyncrl.errors import ConfigError, suggest
from asyncrl.extras import require
from asyncrl.internals import changing_envpool_options, find_env_spec
from asyncrl.naming import check_arguments, locate, name_of, parameters_of

AnyEnv = Any
"""An env of Gymnasium, envpool or PettingZoo, single or vector, or any object with their methods.
"""


class EnvRequest(NamedTuple):
    """What `Backend.make` is told about the env that it is to make."""

    number: int
    """The env's number in the run."""
    width: int = 1
    """How many envs a vector env is to have."""
    seed: int = 0
    """The seed, for backends that take one only when the env is made."""
    render: bool = False


class Backend:
    atari = False
    """Whether the envs are Atari games, which come with the standard preprocessing."""
    prefers_numpy = False
    """Whether its envs are known to check numpy's integers sooner than Python's."""
    limits_steps = False
    """Whether the envs apply `env.max_steps` themselves."""
    takes_width = True
    steps_at_once = False
    """Whether its vector envs step in the caller's thread, or too quickly to overlap with it."""

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self.name = str(config.id)
        self.max_steps = config.max_steps

    def make(self, request: EnvRequest) -> AnyEnv:
        raise NotImplementedError

    def _kwargs(self, request: EnvRequest) -> dict[str, Any]:
        render = request.render or self.config.pixels
        if render and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # Or pygame prints errors.
        return self.config.kwargs | ({"render_mode": "rgb_array"} if render else {})


class Factory(Backend):
    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        assert config.factory
        self._factory = config.factory
        self._gives_envpool = False
        """Known once the first env, which only shows its spaces, has been made."""
        self.name = name_of(self._factory)
        asks = "num_envs" in parameters_of(self._factory)
        self.takes_width = asks and "num_envs" not in config.kwargs
        check_arguments(self._factory, self._kwargs(EnvRequest(0)), "env.kwargs")

    def make(self, request: EnvRequest) -> AnyEnv:
        with _seeding_envpools(request.seed) if self._gives_envpool else contextlib.nullcontext():
            env = self._factory(**self._kwargs(request))
        self._gives_envpool = hasattr(getattr(env, "unwrapped", env), "all_env_ids")
        from_gym = type(getattr(env, "action_space", None)).__module__.startswith("gym.")
        return OldGym(env) if from_gym or self.config.backend == "gym" else env

    def _kwargs(self, request: EnvRequest) -> dict[str, Any]:
        offered = {"index": request.number, "num_envs": request.width} | super()._kwargs(request)
        asked = parameters_of(self._factory)
        return {key: x for key, x in offered.items() if key in asked} | self.config.kwargs


def _seeding_envpools(seed: int) -> contextlib.AbstractContextManager[None]:
    """envpool takes a seed only as it is made. One that a factory gives is mixed with ours."""

    def seeded(options: dict[str, object]) -> dict[str, object]:
        theirs = repr([options.pop(key, None) for key in ("seed", "env_seed")])
        return options | {"seed": (seed + seeds.derive(0, theirs)) % 2**30}

    return changing_envpool_options(seeded)


class Gymnasium(Backend):
    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        # The spec travels with this, so that ids registered in a script work. Loops keep to the
        # order of reset and step themselves.
        self._spec = dataclasses.replace(_find_spec(self.name), order_enforce=False)
        if config.max_steps:  # It replaces the env's own limit, as on the other backends.
            self._spec.max_episode_steps = None
        home = self._spec.entry_point if isinstance(self._spec.entry_point, str) else ""
        ram = (self._spec.kwargs | config.kwargs).get("obs_type") == "ram"
        self.atari = home.startswith("ale_py") and not ram
        wrapped = config.wrappers or self._spec.additional_wrappers
        self.prefers_numpy = home.startswith("gymnasium.envs.classic_control") and not wrapped
        if self.atari:
            require("cv2", self.name)
        if home.startswith("gymnasium.envs.mujoco"):
            choose_renderer()
            require("mujoco", self.name)

    def make(self, request: EnvRequest) -> AnyEnv:
        kwargs = ({"frameskip": 1} if self.atari else {}) | self._kwargs(request)
        env = gymnasium.make(self._spec, disable_env_checker=True, **kwargs)
        if self.atari:
            height, width = self.config.resize or (84, 84)
            skip = self.config.frame_skip or 4
            return gymnasium.wrappers.AtariPreprocessing(env, 30, skip, (width, height))
        if inspect.iscoroutinefunction(env.unwrapped.step):
            _refuse_wrappers(env)
            # Gymnasium's wrappers cannot await, so the time limit becomes ours to keep.
            self.max_steps = self.config.max_steps or getattr(env.spec, "max_episode_steps", None)
            return env.unwrapped
        return env


def _refuse_wrappers(env: AnyEnv) -> None:
    """Refuse wrappers around an async env, because such an env is used without them."""
    while isinstance(env, gymnasium.Wrapper):
        if not isinstance(env, gymnasium.wrappers.TimeLimit | gymnasium.wrappers.OrderEnforcing):
            raise ConfigError(
                f"{type(env).__name__} cannot wrap an env whose step is an `async def`. Do its "
                "work inside the env, or in a Loop."
            )
        env = env.env


class GymnasiumVector(Gymnasium):
    """An env's own vectorised form if it has one, and otherwise a `SyncVectorEnv`."""

    limits_steps = True

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        self.steps_at_once = config.kwargs.get("vectorization_mode") != "async"

    def make(self, request: EnvRequest) -> AnyEnv:
        if self.atari:
            raise ConfigError(f"For {self.name}, use env.backend=gymnasium or env.backend=envpool.")
        limit: dict[str, Any] = {"max_episode_steps": self.max_steps} if self.max_steps else {}
        return gymnasium.make_vec(self._spec, request.width, **limit | self._kwargs(request))


class EnvPool(Backend):
    limits_steps = True

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        envpool = require("envpool", "env.backend=envpool")
        self.name = self.name.removeprefix("ALE/")
        if self.name not in (known := envpool.list_all_envs()):
            raise ConfigError(f"envpool has no env {self.name}. {suggest(self.name, known)}")
        spec = envpool.make_spec(self.name)
        options = spec.config._fields
        homes = [cls.__module__ for cls in type(spec).__mro__]
        self.steps_at_once = any("classic_control" in x or "toy_text" in x for x in homes)
        self.atari = "episodic_life" in options
        for key in config.kwargs:
            if key in _OURS:
                raise ConfigError(f"Set {_OURS[key]} in place of env.kwargs.{key}.")
            if key not in options and not key.startswith(("render_", "from_pixels")):
                raise ConfigError(f"Unknown key env.kwargs.{key}. {suggest(key, options)}")

    def make(self, request: EnvRequest) -> AnyEnv:
        config = self.config
        options: dict[str, Any] = {"max_episode_steps": config.max_steps}
        if self.steps_at_once:  # Waking a thread takes longer than many of these steps.
            options["num_threads"] = -(-request.width // _QUICK_ENVS_PER_THREAD)
        if self.atari:
            options["repeat_action_probability"] = 0.25  # It is part of what a v5 id means.
            options |= {"frame_skip": config.frame_skip, "stack_num": config.frame_stack}
            options |= dict(zip(("img_height", "img_width"), config.resize or (), strict=False))
        options = {key: x for key, x in options.items() if x is not None} | self._kwargs(request)
        options["batch_size"] = min(options.get("batch_size", request.width), request.width)
        env = require("envpool", self.name).make_gymnasium(
            self.name, num_envs=request.width, seed=request.seed % 2**30, **options
        )
        with warnings.catch_warnings(action="ignore"):  # Its bounds are wider than its dtypes.
            env.observation_space, env.action_space  # noqa: B018 - Both are built on first use.
        return env


_QUICK_ENVS_PER_THREAD = 512

# With envpool's own forms of these, the score or the seeds would be wrong.
_OURS = {
    "num_envs": "actors.loops",
    "seed": "seed",
    "episodic_life": "env.life_terminal",
    "reward_clip": "env.clip_reward",
}


class Gym(Backend):
    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        gym = require("gym", "env.backend=gym")
        module, _, name = self.name.rpartition(":")
        if module:
            require(module, f"env.id={self.name}")
        if name not in gym.envs.registry:
            raise ConfigError(f"gym has no env {name}. {suggest(name, gym.envs.registry)}")
        self._spec = gym.envs.registry[name]
        self.max_steps = config.max_steps or self._spec.max_episode_steps

    def make(self, request: EnvRequest) -> AnyEnv:
        # Bare, because gym's wrappers fail on steps of four values, and its checker on NumPy 2.
        gym, entry = require("gym", self.name), self._spec.entry_point
        creator = entry if callable(entry) else gym.envs.registration.load(entry)
        asks = "render_mode" in parameters_of(creator)
        kwargs = self._kwargs(request) if asks else self.config.kwargs
        return OldGym(creator(**self._spec.kwargs | kwargs))


class Control(Backend):
    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        choose_renderer()
        suite = require("dm_control.suite", "env.backend=dm_control")
        self.name = self.name.replace("/", "-")
        if self.name not in (known := ["-".join(task) for task in suite.ALL_TASKS]):
            raise ConfigError(
                f"dm_control has no DOMAIN-TASK {self.name}. {suggest(self.name, known)}"
            )

    def make(self, request: EnvRequest) -> AnyEnv:
        size = (self.config.resize or (84, 84)) if self.config.pixels else None
        domain, task = self.name.split("-")
        repeat = 1 if self.config.wrappers else self.config.frame_skip or 1
        return ControlEnv(domain, task, size, repeat, **self.config.kwargs)


class PettingZoo(Backend):
    """Takes a registered id or a module with `env()`, and prefers the env's parallel form."""

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        zoo = require("pettingzoo", "env.backend=pettingzoo")
        module, _, name = self.name.rpartition(":")
        if module or name.startswith("mpe/"):
            require(module or "mpe2", self.name)
        self._spec = zoo.parallel_registry.get(name) or zoo.aec_registry.get(name)
        self._kind = "parallel" if name in zoo.parallel_registry else "aec"
        if not (self._spec or "." in name):
            known = {*zoo.parallel_registry, *zoo.aec_registry}
            raise ConfigError(f"PettingZoo has no env {name}. {suggest(name, known)}")

    def make(self, request: EnvRequest) -> AnyEnv:
        kwargs = self._kwargs(request)
        if self._spec:
            return require("pettingzoo", self.name).make(self._kind, self._spec, **kwargs)
        env = locate(f"{self.name}.env", "env.id")(**kwargs)
        if not env.metadata.get("is_parallelizable"):
            return env
        return require("pettingzoo.utils", self.name).aec_to_parallel(env)


class OpenSpiel(Backend):
    opponent: str | None = None
    """The bot that plays the other seat. Only the envs of an evaluation have one."""

    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        self.game = load_game(self.name, config.kwargs)
        if not config.action_mask:
            raise ConfigError(f"{self.name} takes only legal moves. Remove env.action_mask=false.")

    def make(self, request: EnvRequest) -> OpenSpielEnv:
        if request.render:
            raise ConfigError(f"OpenSpiel draws no pictures, so {self.name} can have no video.")
        return OpenSpielEnv(self.game, self.opponent)


def choose_backend(config: EnvConfig) -> Backend:
    if config.id is not None and config.factory is not None:
        raise ConfigError("env.id and env.factory are both set. Keep one.")
    if config.factory is not None and config.backend == "openspiel":
        raise ConfigError("env.backend=openspiel makes a game by its env.id. Remove env.factory.")
    if config.factory is not None:
        return Factory(config)
    if config.id is None:
        raise ConfigError("No env is set. Add env=cartpole, env.id=ID or env.factory=PATH.")
    backends: dict[str, Any] = {
        "vector": GymnasiumVector,
        "envpool": EnvPool,
        "gym": Gym,
        "dm_control": Control,
        "pettingzoo": PettingZoo,
        "openspiel": OpenSpiel,
    }
    return backends.get(config.backend, Gymnasium)(config)


def choose_renderer() -> None:
    """With no screen, MuJoCo must be told how to draw before this or a child imports it."""
    if sys.platform == "linux" and not {"MUJOCO_GL", "DISPLAY"} & os.environ.keys():
        os.environ["MUJOCO_GL"] = "osmesa" if ctypes.util.find_library("OSMesa") else "disable"


def _find_spec(name: str) -> gymnasium.envs.registration.EnvSpec:
    if name not in gymnasium.registry and ":" not in name:
        # Atari's ids appear once ale_py is imported, and envpool's names for them lack the `ALE/`.
        if name.startswith("ALE/") or "NoFrameskip" in name or importlib.util.find_spec("ale_py"):
            require("ale_py", name)
        name = f"ALE/{name}" if f"ALE/{name}" in gymnasium.registry else name
    try:
        return find_env_spec(name)
    except ImportError as error:
        raise ConfigError(f"env.id={name} cannot be imported: {error}") from None
    except (gymnasium.error.Error, ValueError, TypeError):
        raise ConfigError(
            f"Unknown env id {name}. {suggest(name.rpartition(':')[2], gymnasium.registry)} "
            "For an id that a module registers, write module:id; for a class, env=module.Class."
        ) from None

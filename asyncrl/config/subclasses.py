"""Finds, as a config is checked, mistakes that would leave a user's subclass silently unused."""

import difflib
import inspect
import re
import warnings

from asyncrl.errors import ConfigError
from asyncrl.loops import Loop, MultiAgentLoop, VectorLoop
from asyncrl.loops.callback import HOOKS, Callback
from asyncrl.naming import name_of
from asyncrl.replay import Sampler


def check_overrides(cls: type) -> None:
    name = name_of(cls)
    if hasattr(cls, "state_dict") != hasattr(cls, "load_state_dict"):
        raise ConfigError(f"To be saved, {name} needs both state_dict and load_state_dict.")
    shipped = next(base for base in cls.__mro__ if base.__module__.startswith("asyncrl."))
    inherited = [key for key in dir(shipped) if getattr(cls, key) is getattr(shipped, key)]
    added = [key for key in dir(cls) if not (key.startswith("_") or hasattr(shipped, key))]
    for base in (Loop, MultiAgentLoop, VectorLoop):
        if issubclass(cls, base):
            entry, other = ("run", "run_episode") if base is VectorLoop else ("run_episode", "run")
            near = [other] if other in added else difflib.get_close_matches(entry, added, 1, 0.8)
            if near and entry in inherited:
                raise ConfigError(f"{name} has {near[0]}, but a {base.__name__} overrides {entry}.")
            if not inspect.iscoroutinefunction(inspect.unwrap(getattr(cls, entry))):
                raise ConfigError(f"{name}.{entry} must be an `async def`.")
    if issubclass(cls, Sampler) and inspect.iscoroutinefunction(cls.sample):
        raise ConfigError(f"{name}.sample must be a plain `def`. Its calls to services block.")
    if issubclass(cls, Callback):
        _check_hooks(cls, inherited)
    by_lowercase = {key.lower(): key for key in inherited}
    for key in added:
        for meant in difflib.get_close_matches(key.lower(), by_lowercase, 1, 0.88):
            message = f"{name}.{key} overrides nothing. Did you mean {by_lowercase[meant]}?"
            warnings.warn(message, stacklevel=1)


def _check_hooks(cls: type, inherited: list[str]) -> None:
    name, hooks = name_of(cls), ", ".join(HOOKS)
    for key in (key for key in dir(cls) if key not in HOOKS and callable(getattr(cls, key, None))):
        near = difflib.get_close_matches(key.lower(), set(HOOKS) & set(inherited), 1, 0.9)
        if near or re.match("on_|_on_(step|training|rollout|event)", key):
            raise ConfigError(f"{name} has {key}, which is never called. The hooks are {hooks}.")
    if set(HOOKS) <= set(inherited):
        raise ConfigError(f"{name} does nothing. Override one of {hooks}.")
    for hook in HOOKS:
        method = getattr(cls, hook)
        if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
            raise ConfigError(f"{name}.{hook} must be a plain `def` that returns.")
        try:
            inspect.signature(method).bind("self", "metrics")
        except TypeError:
            raise ConfigError(f"{name}.{hook} must take (self, metrics).") from None

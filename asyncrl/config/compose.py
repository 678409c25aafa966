"""A run's settings from Hydra's config groups, tuned presets and overrides."""

import contextlib
import importlib.resources
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import yaml
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import ConfigCompositionException, HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asyncrl import settings
from asyncrl.config.overrides import Override, apply, merge
from asyncrl.config.schema import Config, find_algorithm
from asyncrl.errors import ConfigError, suggest
from asyncrl.internals import ConfigLoader, ConfigSearchPath
from asyncrl.learners import Learner, OfflineLearner
from asyncrl.runs.artifacts import PULLED
from asyncrl.runs.files import absolute, flatten, read_yaml

_PRIMARY = "asyncrl"


class Composer:
    """Later wins: defaults, `tuned/ALGO/ENV.yaml`, a subclass's defaults, config files, overrides.

    It has a loader of its own, so it also works inside a user's `@hydra.main`.
    """

    def __init__(
        self, config_dir: str | PathLike[str] | None = None, config_name: str | None = None
    ):
        self._folders = [Path(str(importlib.resources.files("asyncrl.configs")))]
        if config_dir is not None:
            if not absolute(config_dir).is_dir():
                raise ConfigError(f"The config folder {config_dir} does not exist.")
            if (absolute(config_dir) / PULLED).exists():
                raise ConfigError(f"{config_dir} is a pulled run. Use: asyncrl rerun {config_dir}")
            self._folders.insert(0, absolute(config_dir))
        self._primary = (config_name or _PRIMARY).removesuffix(".yaml")
        if self._primary not in (names := self._options("")):
            raise ConfigError(
                f"There is no {self._primary}.yaml in the --config-dir. "
                + suggest(self._primary, names)
            )
        Plugins.instance()  # Registers the sources that the search path names.
        setup_globals()
        path = ConfigSearchPath()
        path.append("hydra", "pkg://hydra.conf")
        for folder in self._folders:
            path.append("main", f"file://{folder}")
        path.append("schema", "structured://")
        self._loader = ConfigLoader(path)

    def compose(self, overrides: Sequence[Override]) -> dict[str, Any]:
        choices = {o.key: o.value for o in overrides if self._is_choice(o)}
        values, chosen = self._load(self._primary, choices)
        for group in choices.keys() & values.keys() - vars(Config()).keys():
            raise ConfigError(
                f"{group}/{choices[group]}.yaml needs this first line: # @package _global_"
            )
        dotted = [Override(key, values.pop(key)) for key in list(values) if "." in str(key)]
        for group in ("algo", "env"):
            if isinstance(name := values.get(group) or chosen.get(group), str):  # `env: cartpole`
                if name in self._options(group):
                    named = self._load(None, {group: name})[0]  # It may set other groups too.
                    values = merge(named, _drop_empty(values | {group: named[group]}))
                    chosen[group] = name
                else:
                    values = apply(values, self._expand(Override(group, name)))
        # Choices of `algo` and `env` come first, wherever they were typed.
        changes = sorted(overrides, key=lambda override: override.key not in ("algo", "env"))
        changes = [x for each in changes if not self._is_choice(each) for x in self._expand(each)]
        values = apply(_drop_empty(values), dotted)
        before = apply(values, [x for x in changes if not x.delete])
        values = apply(values, replace_env(changes))
        values = merge({"algo": {"_target_": "asyncrl.PPO"}}, values)
        with contextlib.chdir(Path.cwd()):  # Its module may go elsewhere as it is imported.
            algorithm = find_algorithm(values["algo"].get("_target_"))
        below = merge(settings.plain(algorithm.defaults), self._tuned(algorithm, chosen.get("env")))
        if deletions := [x for x in changes if x.delete]:
            _check_deletions(deletions, merge(merge(_defaults(algorithm), below), before))
        return _resolve(merge(apply(below, deletions), values), algorithm)

    def algorithms(self, action_spaces: list[Any]) -> list[str]:
        """The names of those that can learn by playing with these actions."""
        files = {name: self._load(None, {"algo": name})[0] for name in self._options("algo")}
        found = {
            name: find_algorithm(x["algo"].get("_target_", "asyncrl.PPO"))
            for name, x in files.items()
        }
        online = {name: x for name, x in found.items() if not issubclass(x, OfflineLearner)}
        online = {name: x for name, x in online.items() if "model" not in files[name]}
        return sorted(k for k, x in online.items() if not any(map(x.Model.needs, action_spaces)))

    def _options(self, group: str) -> list[str]:
        return [path.stem for folder in self._folders for path in (folder / group).glob("*.yaml")]

    def _is_choice(self, override: Override) -> bool:
        return isinstance(override.value, str) and override.value in self._options(override.key)

    def _expand(self, override: Override) -> list[Override]:
        """What `algo=` and `env=` mean when they name no file."""
        key, name, _ = override
        options = self._options(key)
        if isinstance(name, dict) or override.delete or not (options or key in ("algo", "env")):
            return [override]
        name = str(name)
        if key == "env" and (name in gymnasium.registry or ":" in name):
            return [Override("env.id", name)]
        if "." in name:
            return [Override("env.factory" if key == "env" else f"{key}._target_", name)]
        if key == "env" and ("-" in name or "/" in name):
            return [Override("env.id", name)]
        if any((folder / key / f"{name}.yml").exists() for folder in self._folders):
            raise ConfigError(f"Hydra reads only .yaml files. Rename {key}/{name}.yml.")
        kind = {"algo": "algorithm", "env": "env preset"}.get(key, key)
        other = {"algo": " For your own, write algo=my_module.MyAlgorithm."}.get(key, "")
        other = " For a Gymnasium id, write env.id=ID." if key == "env" else other
        raise ConfigError(f"Unknown {kind} {name}. {suggest(name, options)}{other}")

    def _load(self, primary: str | None, choices: dict[str, str]) -> tuple[Any, dict[str, Any]]:
        """What the files say, and which file of each group was chosen."""
        if primary == _PRIMARY:
            listed: Any = ["algo", "env"]
        else:
            try:
                listed = self._hydra(primary, []).hydra.runtime.choices
            except ConfigError:
                listed = choices  # Its defaults list may need one of them.
        words = [f"{'' if key in listed else '+'}{key}='{name}'" for key, name in choices.items()]
        loaded = self._hydra(primary, words)
        values: Any = OmegaConf.to_container(loaded)
        return values, values.pop("hydra")["runtime"]["choices"]

    def _hydra(self, primary: str | None, words: list[str]) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):  # Hydra's notes on its own versions.
                return self._loader.load_configuration(primary, words, RunMode.RUN)
        except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
            wrapped = isinstance(error, ConfigCompositionException) and not str(error)
            cause = str(error.__cause__ if wrapped else error).partition("Config search path")[0]
            if isinstance(error, UnicodeError):
                cause = "one of them is not UTF-8. Save it in that encoding."
            raise ConfigError(
                f"The config files in {self._folders[0]} cannot be read: {' '.join(cause.split())}"
            ) from None

    def _tuned(self, algorithm: type, env: str | None) -> dict[str, Any]:
        """A subclass with no settings of its own for `env` gets its parent's, less its defaults."""
        for cls in algorithm.__mro__ if env else ():
            for folder in self._folders:
                if (path := folder / "tuned" / cls.__name__.lower() / f"{env}.yaml").is_file():
                    tuned = _drop_empty(read_yaml(path))
                    declared = _declared(algorithm, above=cls)
                    return apply(tuned, [Override(key, None, delete=True) for key in declared])
        return {}


def replace_env(overrides: list[Override]) -> list[Override]:
    """Setting one of `env.id` and `env.factory` clears what a file gave the other."""
    if any(override.key in ("env.id", "env.factory") for override in overrides):
        return [Override("env.id", None), Override("env.factory", None), *overrides]
    return overrides


def _drop_empty(values: dict[str, Any]) -> dict[str, Any]:
    kept = settings.without_empty_groups(Config, values)
    return {key: x for key, x in kept.items() if key != "algo" or x is not None}


def _declared(algorithm: Any, above: Any) -> Iterator[str]:
    """The keys that the user's classes give defaults to, in `Config` or in `defaults`."""

    def own(cls: type, base: type) -> list[Any]:
        newer = [x for x in cls.__mro__ if x not in base.__mro__]
        return [x for x in newer if not x.__module__.startswith("asyncrl.")]

    for config in filter(is_dataclass, own(algorithm.Config, above.Config)):
        yield from (f"algo.{name}" for name in settings.declared_fields(config))
    if any("defaults" in vars(cls) for cls in own(algorithm, above)):
        shipped = [x for x in algorithm.__mro__ if x not in own(algorithm, above)]
        inherited = [x for cls in shipped for x in vars(cls).get("defaults", {}).values()]
        for group, values in algorithm.defaults.items():
            if not any(values is x for x in inherited):
                yield from flatten({group: values})


def _defaults(algorithm: type[Learner]) -> dict[str, Any]:
    defaults = settings.plain(Config(algo=algorithm.Config()))
    defaults["stop"]["steps"] = None
    return defaults


def _check_deletions(deletions: list[Override], known: dict[str, Any]) -> None:
    for key in (x.key for x in deletions):
        *groups, name = key.split(".")
        parent: Any = known
        for group in groups:
            parent = parent.get(group) if isinstance(parent, dict) else None
        if not (isinstance(parent, dict) and name in parent):
            warnings.warn(f"~{key} removes nothing. {suggest(key, flatten(known))}", stacklevel=1)


def _resolve(values: dict[str, Any], algorithm: type[Learner]) -> dict[str, Any]:
    """Fill in each `${key}`, which may name a default."""
    if "${" not in repr(values):
        return values
    try:
        resolved: Any = OmegaConf.to_container(
            OmegaConf.create(merge(_defaults(algorithm), values)), resolve=True
        )
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return resolved

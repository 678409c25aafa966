"""Composes a run's settings, as plain dicts, from Hydra's config groups, the tuned presets and the
user's overrides. `train`, the commands and sweeps each make a `Composer` for this."""

import contextlib
import copy
import importlib.resources
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import is_dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import yaml
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import ConfigCompositionException, HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from asyncrl import settings
from asyncrl.config import config_files
from asyncrl.config.hindsight import defaults_outside_algo
from asyncrl.config.hydra_block import HydraBlock, Resolver
from asyncrl.config.overrides import Override, apply, merge
from asyncrl.config.schema import Config, find_algorithm
from asyncrl.errors import ConfigError, suggest
from asyncrl.internals import ConfigLoader, ConfigSearchPath
from asyncrl.learners import Learner, OfflineLearner
from asyncrl.runs.artifacts import PULLED
from asyncrl.runs.files import absolute, flatten, read_yaml

_PRIMARY = "asyncrl"
_PLUGINS = {
    "launcher/joblib": "hydra-joblib-launcher",
    "launcher/submitit": "hydra-submitit-launcher",
    "sweeper/optuna": "hydra-optuna-sweeper",
}
_OR_ELSE = {
    "algo": " For your own, write algo=my_module.MyAlgorithm.",
    "env": " For a Gymnasium id, write env.id=ID.",
}


class Composed(NamedTuple):
    values: dict[str, Any]
    block: HydraBlock
    environment: dict[str, str]
    """The variables that `hydra.job.env_set` and `env_copy` ask for."""
    subfolder: str
    """The folder of a trial, within its sweep's folder."""


class Composer:
    """Each of these wins over those before it: the defaults, `tuned/ALGO/ENV.yaml`, a subclass's
    defaults, config files, and overrides.

    A Composer has a Hydra loader of its own, so it also works inside a user's `@hydra.main`.
    """

    def __init__(
        self,
        config_dir: str | PathLike[str] | None = None,
        config_name: str | None = None,
        hydra_words: Sequence[str] = (),
    ):
        """`hydra_words` are the overrides of Hydra's own settings."""
        if config_dir is None and config_name:
            if absolute(config_name).is_file():
                config_dir, config_name = absolute(config_name).parent, Path(config_name).name
            elif config_name.removesuffix(".yaml") != _PRIMARY:
                raise config_files.not_found(config_name)
        self._folders = [Path(str(importlib.resources.files("asyncrl.configs")))]
        if config_dir is not None:
            if not absolute(config_dir).is_dir():
                raise ConfigError(f"The config folder {config_dir} does not exist.")
            if (absolute(config_dir) / PULLED).exists():
                raise ConfigError(f"{config_dir} is a pulled run. Use: asyncrl rerun {config_dir}")
            self._folders.insert(0, absolute(config_dir))
        self._primary = (config_name or _PRIMARY).removesuffix(".yaml")
        if self._primary not in (names := self._options("")):
            stem = config_files.stem_of(self._primary)
            config_files.check_suffix(self._folders, stem)
            if (self._folders[0] / self._primary).is_file() and stem not in names:
                raise config_files.misnamed(self._folders[0] / self._primary)
            raise ConfigError(
                f"There is no {config_name if '.' in self._primary else f'{stem}.yaml'} in "
                f"{self._folders[0]}. {suggest(stem, names)}"
            )
        Plugins.instance()  # Registers the sources that the search path names.
        setup_globals()
        path = ConfigSearchPath()
        path.append("hydra", "pkg://hydra.conf")
        for folder in self._folders:
            path.append("main", f"file://{folder}")
        plugins: list[Any] = Plugins.instance().discover(SearchPathPlugin)
        for plugin in plugins:
            plugin().manipulate_search_path(path)
        path.append("schema", "structured://")
        self.search_path, self._loader = path, ConfigLoader(path)
        self.hydra_words, self._resolve = list(hydra_words), Resolver()
        self._loaded: dict[tuple[str | None, ...], tuple[DictConfig, Any]] = {}
        self._is_plain = config_dir is None and not hydra_words
        sources = []
        if not self._is_plain:
            with contextlib.suppress(ConfigError):  # Its defaults list may need an override.
                sources = self._load(self._primary, {})[1]["runtime"]["config_sources"]
        self._folders += [_folder_of(x) for x in sources if "searchpath" in x["provider"]]

    def compose(self, overrides: Sequence[Override]) -> dict[str, Any]:
        return self.compose_job(overrides).values

    def compose_job(
        self, overrides: Sequence[Override], number: int | None = None, preset: str | None = None
    ) -> Composed:
        """`number` is that of a trial in a sweep. `preset` names an env that is given by value."""
        block = self.block(overrides)
        block.describe_job(overrides, number)
        values, algorithm = self._merged(overrides, preset)
        folder = block.given.get("run.dir" if number is None else "sweep.dir")
        named = {"dir": folder, "name": block.given.get("job.name")}
        if isinstance(run := values.get("run", {}), dict):
            named = {key: x for key, x in named.items() if x and not run.get(key)}
            values = merge(values, {"run": named} if named else {})
        whole = merge(_defaults(algorithm), values)
        others = block.node["job"]["env_set"], block.given.get("sweep.subdir", number or 0)
        environment, subfolder = (self._resolve(x, whole, block) for x in others)
        if "${" in (text := repr(values)):
            chosen, values = values["algo"].keys(), self._resolve(whole, whole, block)
            # Planning has defaults of its own for the settings that nobody has chosen or read.
            algo = values["algo"].items()
            values["algo"] = {k: x for k, x in algo if k in chosen or f"algo.{k}" in text}
        return Composed(values, block, {k: str(x) for k, x in environment.items()}, str(subfolder))

    def block(self, overrides: Sequence[Override]) -> HydraBlock:
        """Hydra's own settings, which any file that the overrides choose may change."""
        node = self._load(self._primary, self._choices(overrides))[1]
        return HydraBlock(node, node if self._is_plain else self._load(None, {})[1])

    def hydra_config(self, overrides: Sequence[Override]) -> DictConfig:
        """What the config files say, in the form that Hydra's launchers take."""
        return copy.deepcopy(self._chosen(self._primary, self._choices(overrides))[0])

    def find(self, path: str) -> Path | None:
        """Find a file in the user's config folder, or else in asyncrl's."""
        config_files.check_suffix(self._folders, path.removesuffix(".yaml"))
        return next((x / path for x in self._folders if (x / path).is_file()), None)

    def _choices(self, overrides: Sequence[Override]) -> dict[str, str]:
        for each in overrides:
            self._check_choice(each)
        return {o.key: o.value for o in overrides if self._is_choice(o)}

    def _check_choice(self, override: Override) -> None:
        """Refuse a file's name where a group takes only its stem, and a file that Hydra ignores."""
        key, name, _ = override
        if not (isinstance(name, str) and any((x / key).is_dir() for x in self._folders)):
            return
        stem, options = config_files.stem_of(name), self._options(key)
        config_files.check_suffix(self._folders, f"{key}/{stem}")
        if name != stem and name not in options:
            if (short := Path(stem).name) in options:
                raise ConfigError(f"{key}={name} has more than a name. Write {key}={short}.")
            if not name.endswith("."):
                raise ConfigError(
                    f"{key}={name} names a file, and {key} takes a name. Put the file at "
                    f"DIR/{key}/{short}.yaml, and write --config-dir DIR {key}={short}."
                )

    def _merged(
        self, overrides: Sequence[Override], preset: str | None
    ) -> tuple[dict[str, Any], type[Learner]]:
        choices = self._choices(overrides)
        values, node = self._load(self._primary, choices)
        chosen = node["runtime"]["choices"]
        for group in choices.keys() & values.keys() - vars(Config()).keys():
            raise ConfigError(
                f"{group}/{choices[group]}.yaml needs this first line: # @package _global_"
            )
        dotted = [Override(key, values.pop(key)) for key in list(values) if "." in str(key)]
        for group in ("algo", "env"):
            if isinstance(name := values.get(group) or chosen.get(group), str):  # `env: cartpole`
                self._check_choice(Override(group, name))
                if name in self._options(group):
                    named = self._load(None, {group: name})[0]  # It may set other groups too.
                    values = merge(named, drop_empty(values | {group: named[group]}))
                    chosen[group] = name
                else:
                    values = apply(values, self._expand(Override(group, name)))
        # Choices of `algo` and `env` come first, wherever they were typed.
        changes = sorted(overrides, key=lambda override: override.key not in ("algo", "env"))
        changes = [x for each in changes if not self._is_choice(each) for x in self._expand(each)]
        values = apply(drop_empty(values), dotted)
        before = apply(values, [x for x in changes if not x.delete])
        values = apply(values, replace_env(changes))
        values = merge({"algo": {"_target_": "asyncrl.PPO"}}, values)
        with contextlib.chdir(Path.cwd()):  # Its module may go elsewhere as it is imported.
            algorithm = find_algorithm(values["algo"].get("_target_"))
        tuned = self._tuned(algorithm, chosen.get("env") or preset)
        below = merge(settings.plain(defaults_outside_algo(algorithm, values)), tuned)
        if deletions := [x for x in changes if x.delete]:
            _check_deletions(deletions, merge(merge(_defaults(algorithm), below), before))
        return merge(apply(below, deletions), values), algorithm

    def algorithms(
        self,
        action_spaces: list[gymnasium.Space[object]],
        suits: Callable[[type[Learner]], bool] = lambda _: True,
    ) -> list[str]:
        """The names of the online algorithms that take all of these actions, and that suit."""
        files = {name: self._load(None, {"algo": name})[0] for name in self._options("algo")}
        found = {
            name: find_algorithm(x["algo"].get("_target_", "asyncrl.PPO"))
            for name, x in files.items()
        }
        online = {name: x for name, x in found.items() if not issubclass(x, OfflineLearner)}
        online = {name: x for name, x in online.items() if "model" not in files[name] and suits(x)}
        return sorted(k for k, x in online.items() if not any(map(x.Model.needs, action_spaces)))

    def _options(self, group: str) -> list[str]:
        return [path.stem for folder in self._folders for path in (folder / group).glob("*.yaml")]

    def _is_choice(self, override: Override) -> bool:
        return isinstance(override.value, str) and override.value in self._options(override.key)

    def _expand(self, override: Override) -> list[Override]:
        """Translate an `algo=` or `env=` that names no file into an import path or an env id."""
        key, name, _ = override
        options = self._options(key)
        if isinstance(name, dict) or override.delete or not (options or key in ("algo", "env")):
            return [override]
        name = str(name)
        if key == "env" and (name in gymnasium.registry or ":" in name):
            return [Override("env.id", name)]
        if "." in name.strip("."):
            return [Override("env.factory" if key == "env" else f"{key}._target_", name)]
        if key == "env" and ("-" in name or "/" in name):
            return [Override("env.id", name)]
        kind = {"algo": "algorithm", "env": "env preset"}.get(key, key)
        raise ConfigError(f"Unknown {kind} {name}. {suggest(name, options)}{_OR_ELSE.get(key, '')}")

    def _load(self, primary: str | None, choices: dict[str, str]) -> tuple[Any, dict[str, Any]]:
        """The run's settings as the files give them, and Hydra's own settings."""
        values = copy.deepcopy(self._chosen(primary, choices)[1])
        return values, values.pop("hydra")

    def _chosen(self, primary: str | None, choices: dict[str, str]) -> tuple[DictConfig, Any]:
        if primary == _PRIMARY:
            listed: Collection[str] = ["algo", "env"]
        else:
            try:
                listed = self._hydra(primary, [])[0].hydra.runtime.choices
            except ConfigError:
                listed = choices  # Its defaults list may need one of them.
        words = [f"{'' if key in listed else '+'}{key}='{name}'" for key, name in choices.items()]
        return self._hydra(primary, words)

    def _hydra(self, primary: str | None, words: list[str]) -> tuple[DictConfig, Any]:
        """The config as Hydra's object and as plain values. The trials of a sweep share both."""
        if (key := (primary, *words)) not in self._loaded:
            loaded = self._read(primary, words + self.hydra_words if primary else words)
            self._loaded[key] = loaded, OmegaConf.to_container(loaded)
        return self._loaded[key]

    def _read(self, primary: str | None, words: list[str]) -> DictConfig:
        try:
            with warnings.catch_warnings(action="ignore"):  # Hydra's notes on its own versions.
                return self._loader.load_configuration(primary, words, RunMode.RUN)
        except KeyError as error:
            raise ConfigError(f"hydra.job.env_copy names {error}. Set that variable.") from None
        except (HydraException, yaml.YAMLError, OSError, ValueError) as error:
            wrapped = isinstance(error, ConfigCompositionException) and not str(error)
            cause = str(error.__cause__ if wrapped else error).partition("Config search path")[0]
            if isinstance(error, UnicodeError):
                cause = "one of them is not UTF-8. Save it in that encoding."
            for name, package in _PLUGINS.items():
                if re.search(f"Could not find 'hydra/{name}", cause):
                    cause += f" It comes with: pip install {package}"
            files = f"The config files in {self._folders[0]}"
            what = "Hydra's settings" if "hydra" in cause else files
            raise ConfigError(f"{what} cannot be read: {' '.join(cause.split())}") from None

    def _tuned(self, algorithm: type[Learner], env: str | None) -> dict[str, object]:
        """The tuned preset for `env`. A subclass gets its parent's, less the keys that it sets."""
        for cls in algorithm.__mro__ if env else ():
            if path := self.find(f"tuned/{cls.__name__.lower()}/{env}.yaml"):
                tuned = drop_empty(read_yaml(path))
                declared = _declared(algorithm, above=cls)
                return apply(tuned, [Override(key, None, delete=True) for key in declared])
        return {}


def replace_env(overrides: list[Override]) -> list[Override]:
    """Setting one of `env.id` and `env.factory` clears what a file gave the other."""
    if any(override.key in ("env.id", "env.factory") for override in overrides):
        return [Override("env.id", None), Override("env.factory", None), *overrides]
    return overrides


def drop_empty(values: dict[str, Any]) -> dict[str, Any]:
    """Leave out the groups that have nothing under them, which YAML reads as null."""
    kept = settings.without_empty_groups(Config, values)
    return {key: x for key, x in kept.items() if key != "algo" or x is not None}


def _declared(algorithm: type[Learner], above: Any) -> Iterator[str]:
    """The keys that the user's classes give defaults to, in `Config` or in `defaults`."""

    def own(cls: type, base: type) -> list[type]:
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


def _check_deletions(deletions: list[Override], known: dict[str, object]) -> None:
    for key in (x.key for x in deletions):
        *groups, name = key.split(".")
        parent: object = known
        for group in groups:
            parent = parent.get(group) if isinstance(parent, dict) else None
        if not (isinstance(parent, dict) and name in parent):
            warnings.warn(f"~{key} removes nothing. {suggest(key, flatten(known))}", stacklevel=1)


def _folder_of(source: dict[str, str]) -> Path:
    """The folder that an entry of `hydra.searchpath` stands for."""
    if source["schema"] != "pkg":
        return absolute(source["path"])
    try:
        return Path(str(importlib.resources.files(source["path"].replace("/", "."))))
    except ModuleNotFoundError:
        raise ConfigError(
            f"hydra.searchpath names {source['path']}, which is no package."
        ) from None

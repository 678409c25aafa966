"""`asyncrl.Repo`, which lists and runs a git repository's code, as `asyncrl repo` does.

A *component* is a class or a script of the repository that can be run.
"""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import msgspec

from asyncrl.errors import ConfigError, suggest
from asyncrl.registry import limited_yaml
from asyncrl.registry.repos import components as manifests
from asyncrl.registry.repos import external, git
from asyncrl.registry.repos.components import Component
from asyncrl.runs import Run
from asyncrl.runs.files import PathLike, absolute
from asyncrl.runs.provenance import public_url


class Repo:
    """A git repository at one commit. Opening and listing it run none of its code.

        repo = Repo("DLR-RM/stable-baselines3", "v2.9.0", trust=True)
        run = repo.build("PPO", "MlpPolicy", "CartPole-v1").call("learn", 10_000)

    `source` is a URL, a folder or GitHub's `owner/name`, and `ref` is a branch, tag or commit.
    `components` is a file that stands in for its components.yaml. With `venv`, its code runs in a
    cached virtual environment of its own. Running any of it needs `trust`.
    """

    def __init__(
        self,
        source: PathLike,
        ref: str | None = None,
        *,
        components: PathLike | None = None,
        venv: bool = False,
        trust: bool = False,
        quiet: bool = False,
    ) -> None:
        url = git.url_of(os.fspath(source))
        self.url = public_url(url)
        self.commit, self._archive = git.fetch(url, ref)
        self._venv, self._trust, self._quiet = venv, trust, quiet
        if components is None:
            self._manifest = manifests.in_archive(self._archive, self.url)
            local = absolute(source) / manifests.NAME
            has_manifest = not ref and local.is_file()
            if has_manifest and local.read_bytes() != manifests.committed(self._archive):
                warnings.warn(f"{local} counts only once it is committed.", stacklevel=2)
        elif absolute(components).is_file():
            with absolute(components).open("rb") as file:
                self._manifest = manifests.read(file.read(manifests.LARGEST + 1), components)
        else:
            raise ConfigError(f"There is no file {components}.")

    @property
    def components(self) -> dict[str, dict[str, Any]]:
        """The components by name, as components.yaml lists them or as found in the source."""
        return msgspec.to_builtins(self._manifest.components)

    def save_components(self, path: PathLike) -> None:
        """Write the components to a new file, which can be edited and passed as `components`."""
        if absolute(path).exists():
            raise ConfigError(f"{path} already exists, and is never overwritten.")
        absolute(path).write_bytes(limited_yaml.dump(msgspec.to_builtins(self._manifest)))

    def build(self, name: str, /, *args: object, **arguments: object) -> "Call":
        """Choose a class, by its component's name or its import path, and its arguments."""
        if not self._component(name).cls:
            raise ConfigError(f"{name} is a script, not a class. Use repo.run({name!r}).")
        return Call(self, name, list(args), arguments)

    def run(
        self, name: str, /, *args: object, run: dict[str, str] | None = None, **arguments: object
    ) -> Run:
        """Run a script with those flags, or build a class and call its component's `method`.

        `run` may have the tracked run's `dir` and `name`.
        """
        return self._start(self._config(name, list(args), arguments, run))

    def _component(self, name: str) -> Component:
        if name in self._manifest.components:
            return self._manifest.components[name]
        if "." not in name:
            raise ConfigError(
                f"{self.url} has no {name}. {suggest(name, self._manifest.components)}"
            )
        return manifests.component({"script" if name.endswith(".py") else "class": name}, name)

    def _config(
        self, name: str, args: list[object], arguments: dict[str, object], run: object = None
    ) -> dict[str, Any]:
        """The config.yaml of a run of that component. `named` lists the keys that the user gave."""
        component = msgspec.to_builtins(self._component(name))
        defaults = component.get("arguments", {})
        given = manifests.as_listed(arguments, defaults)
        component["arguments"] = defaults | given
        return {
            "repository": self.url,
            "commit": self.commit,
            "name": name,
            "component": component,
            "args": args,
            "named": {"arguments": list(given)},
            "venv": self._venv,
            "requirements": self._manifest.requirements,
            "run": run or {},
        }

    def _start(self, config: dict[str, object], trust: bool = False) -> Run:
        external.check_trusted(config, self._trust or trust)
        return external.start(config, self._archive, self._quiet)

    def __repr__(self) -> str:
        return f"Repo({self.url!r}, {self.commit!r})"


@dataclass
class Call:
    """What `Repo.build` returns: a class and its arguments. Nothing is built before `call`."""

    repo: Repo
    name: str
    args: list[object]
    arguments: dict[str, object]

    def call(
        self, method: str, /, *args: object, run: dict[str, str] | None = None, **arguments: object
    ) -> Run:
        """Build the object, call its method and save it, as a tracked run."""
        config = self.repo._config(self.name, self.args, self.arguments, run)
        component = config["component"]
        is_listed = component.get("method") == method
        defaults = component.get("method_arguments", {}) if is_listed else {}
        component |= {"method": method, "method_arguments": defaults | arguments}
        config["named"]["method_arguments"] = list(arguments)
        return self.repo._start(config | {"method_args": list(args)})

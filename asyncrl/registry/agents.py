"""`asyncrl.get_agent` and `asyncrl.list_agents`: trained agents by name and version.

A version is either a file that a git repository's components.yaml lists, or a run that was
published to a registry as `AGENT:VERSION`.
"""

import hashlib
import os
import sys
import warnings
from typing import Any
from urllib.parse import urlsplit

import gymnasium
import msgspec

from asyncrl.data import Nest
from asyncrl.errors import ConfigError, suggest
from asyncrl.policy.policy import Policy, load, make_env
from asyncrl.registry.repos import external
from asyncrl.registry.repos.checkout import Checkout, HostedEnv, HostedPolicy
from asyncrl.registry.repos.components import as_listed
from asyncrl.registry.repos.repo import Repo
from asyncrl.registry.rerun import rerun
from asyncrl.registry.transfer import open_store, publish, pull
from asyncrl.runs import Run, index
from asyncrl.runs.files import PathLike, exclusively
from asyncrl.runs.record import Head
from asyncrl.runs.secrets import reveal


def list_agents(source: PathLike | Repo, *, registry: PathLike | None = None) -> list[str]:
    """Name a repository's components, or a registry's agents. None of their code is run."""
    repo, registry = _sources(source, registry, trust=False)
    return list(dict.fromkeys([*(repo.components if repo else ()), *_published(registry)]))


def get_agent(
    source: PathLike | Repo, name: str, *, registry: PathLike | None = None, trust: bool = False
) -> "SharedAgent":
    """An agent of a repository, or of a registry's file or URL.

    With a repository, `registry` adds the versions that were published there.

        get_agent("owner/name", "walker", trust=True).enable_version("v1").act(obs)
    """
    repo, registry = _sources(source, registry, trust)
    published = _published(registry)
    if name not in (known := [*(repo.components if repo else ()), *published]):
        raise ConfigError(f"There is no agent {name}. {suggest(name, known)}")
    own = repo if repo and name in repo.components else None
    return SharedAgent(name, own, registry, trust or bool(repo and repo._trust))


class SharedAgent:
    """The agent that `get_agent` returns. `run` is the enabled version's run, if it has one."""

    def __init__(
        self, name: str, repo: Repo | None, registry: PathLike | None, trust: bool
    ) -> None:
        self.name, self._repo, self._registry, self._trust = name, repo, registry, trust
        self.run: Run | None = None
        self._policy: Policy | HostedPolicy | None = None

    def list_versions(self) -> list[str]:
        """The versions in the repository, and then the published versions, oldest first."""
        return list(self._versions())

    def list_hyperparameters(self) -> dict[str, Any]:
        """What `train` takes, with the values of the enabled version or else the defaults."""
        if not (run := self._reference_run()):
            assert self._repo
            return self._repo.components[self.name].get("arguments", {})
        if run.head.is_external:
            return run.config["component"].get("arguments", {})
        return {key: x for key, x in run.config["algo"].items() if key != "_target_"}

    def enable_version(self, version: str | None = None) -> "SharedAgent":
        """Load that version, or the latest."""
        found = self._choose(version)
        if isinstance(found, Head):
            return self._enable(self._pull(found))
        checkout, component = self._from_repo()
        self.run, self._policy = None, HostedPolicy(checkout, component, found)
        return self

    def act(self, obs: Nest, deterministic: bool = True) -> Nest:
        return self._loaded().act(obs, deterministic)

    def reset(self) -> None:
        """Forget the episode so far."""
        self._loaded().reset()

    def get_environment(self, render: bool = False) -> gymnasium.Env | gymnasium.vector.VectorEnv:
        """Make a new Gymnasium env of the kind that the agent was trained on."""
        if not (run := self._reference_run()):
            checkout, component = self._from_repo()
            name, kwargs = component.get("env"), component.get("env_kwargs", {})
        elif run.head.is_external:
            external.check_run(run, self._trust)
            checkout = Checkout(run.dir / external.SOURCE, run.config)
            name, kwargs = external.env_of(run.config, run.summary)
        else:
            return make_env(run, render, trust=self._trust)
        if not name:
            raise ConfigError(f"The env of {self.name} is not known. Add `env:` to its component.")
        return HostedEnv(checkout, name, reveal(kwargs), render)

    def train(self, *, run: dict[str, str] | None = None, **hyperparameters: object) -> Run:
        """Train the agent anew as a tracked run, and enable it. `run` may have `dir` and `name`."""
        if first := self._reference_run():
            key = "algo"
            if first.head.is_external:
                key, listed = "component.arguments", first.config["component"].get("arguments", {})
                hyperparameters = as_listed(hyperparameters, listed)
            changes = {f"{key}.{name}": x for name, x in hyperparameters.items()}
            trained = rerun(first, trust=self._trust, quiet=False, run=run or {}, **changes)
        elif self._repo:
            config = self._repo._config(self.name, [], hyperparameters, run)
            trained = self._repo._start(config, self._trust)
        self._enable(trained)
        return trained

    def publish(self, version: str, to: PathLike | None = None, notes: str = "") -> str:
        """Publish what `train` made as a new version, and give its run's id."""
        if not self.run:
            raise ConfigError(f"{self.name} has no run to publish. Call train first.")
        if not (to := to or self._registry):
            raise ConfigError("Say where to publish it: to=FILE.yaml or to=URL.")
        id = publish(self.run, to, version=f"{self.name}:{version}", notes=notes)
        self._registry = self._registry or to
        return id

    def _versions(self) -> dict[str, str | Head]:
        """Each version is the path of a file in the repository, or the head of a published run."""
        files = self._repo.components[self.name].get("versions", {}) if self._repo else {}
        published = _published(self._registry).get(self.name, {})
        if both := files.keys() & published.keys():
            warnings.warn(
                f"{self.name}:{min(both)} is the repository's, not the one in {self._registry}.",
                stacklevel=1,
            )
        return files | {key: x for key, x in published.items() if key not in files}

    def _choose(self, version: str | None) -> str | Head:
        if not (versions := self._versions()):
            raise ConfigError(f"{self.name} has no versions. Call train, or give a registry.")
        if version is not None and str(version) not in versions:
            raise ConfigError(f"{self.name} has no version {version}. {suggest(version, versions)}")
        return versions[list(versions)[-1] if version is None else str(version)]

    def _reference_run(self) -> Run | None:
        """The enabled run, or else the latest published run of an agent with no repository."""
        if self.run or self._repo:
            return self.run
        return self._pull(self._choose(None))

    def _pull(self, head: str | Head) -> Run:
        assert self._registry and isinstance(head, Head)
        key = hashlib.sha256(msgspec.json.encode([str(self._registry), head])).hexdigest()[:8]
        with exclusively(folder := index.home() / "pulled" / f"{head.id}-{key}"):
            return Run(folder) if any(folder.iterdir()) else pull(head.id, self._registry, folder)

    def _enable(self, run: Run) -> "SharedAgent":
        open_policy = external.open_agent if run.head.is_external else load
        self._policy = open_policy(run, trust=self._trust)
        self.run = run
        return self

    def _from_repo(self) -> tuple[Checkout, dict[str, Any]]:
        assert self._repo
        external.check_trusted(config := self._repo._config(self.name, [], {}), self._trust)
        return Checkout(self._repo._archive, config), config["component"]

    def _loaded(self) -> Policy | HostedPolicy:
        if self._policy is None:
            raise ConfigError(f"Call enable_version or train before {self.name} acts.")
        return self._policy

    def __repr__(self) -> str:
        return f"SharedAgent({self.name!r})"


def _sources(
    source: PathLike | Repo, registry: PathLike | None, trust: bool
) -> tuple[Repo | None, PathLike | None]:
    """Decide whether `source` is a repository or a registry, and return one of each or None.

    A URL with no path is a registry's. So is a URL with a path at which git finds nothing.
    """
    if isinstance(source, Repo):
        return source, registry
    url = urlsplit(text := os.fspath(source))
    is_web = url.scheme in ("http", "https")
    if not (text.lower().endswith((".yaml", ".yml")) or (is_web and not url.path.strip("/"))):
        try:
            return Repo(source, trust=trust), registry
        except ConfigError:
            if not (is_web and _answers(text)):
                raise
    found = open_store(source)
    if registry and os.fspath(registry) != text:
        raise ConfigError(f"{found} is itself a registry. Give registry= only with a repository.")
    return None, source


def _answers(url: str) -> bool:
    try:
        open_store(url).heads(1)
    except (ConfigError, ConnectionError):
        return False  # The caller has git's error to show.
    return True


def _published(registry: PathLike | None) -> dict[str, dict[str, Head]]:
    agents: dict[str, dict[str, Head]] = {}
    heads = open_store(registry, create=True).heads(sys.maxsize, versioned=True) if registry else []
    for head in reversed(heads):
        for name, _, version in (each.partition(":") for each in head.versions):
            agents.setdefault(name, {})[version] = head
    return agents

"""A distributed program as data: named parts, wired by handles."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError, suggest
from asyncrl.launch.inline import InlineLauncher
from asyncrl.launch.launcher import Job, Launcher
from asyncrl.launch.local import LocalLauncher
from asyncrl.launch.network import MOOLIB_WARNING, check_transport
from asyncrl.launch.part import Part
from asyncrl.launch.slurm_config import program_settings
from asyncrl.launch.slurm_program import run_on_slurm
from asyncrl.rpc import Handle, Remote


class Program:
    """Says what runs. The launcher decides where.

    ```
    program = Program()
    novelty = program.serve("novelty", Novelty)
    program.spawn("workers", work, novelty, replicas=4)
    results = program.run("local")["workers"]
    ```
    """

    def __init__(self) -> None:
        self.parts: dict[str, Part] = {}
        self.leads: set[str] = set()
        """The program is over when these parts have returned. Each spawned function is one."""
        self._replicas: dict[str, list[str]] = {}
        self._pins: dict[str, int] = {}

    def serve(self, name: str, cls: type[Remote], /, *args: object, **kwargs: object) -> Handle:
        """Add `cls(*args, **kwargs)`, built in the process where it runs."""
        if not (isinstance(cls, type) and issubclass(cls, Remote)):
            raise ConfigError(
                f"{name} must be a subclass of asyncrl.Remote, but is {cls!r}. "
                "Pass the class and then its arguments."
            )
        self.add(Part(name, cls, args, kwargs, served=True))
        return Handle(name, cls)

    def spawn(
        self,
        name: str,
        work: Callable[..., object],
        /,
        *args: object,
        replicas: int = 1,
        **kwargs: object,
    ) -> None:
        """Add copies of `work(*args, **kwargs)`. A parameter `replica` gets the copy's number."""
        if replicas < 1:
            raise ConfigError(f"{name} needs at least 1 replica, but has replicas={replicas}.")
        names = [f"{name}-{replica}" for replica in range(replicas)]
        numbered = "replica" in inspect.signature(work).parameters
        if numbered and "replica" in kwargs:
            raise ConfigError(f"{name} gets each copy's number as replica. Do not pass one.")
        for replica, part in enumerate(names):
            number = {"replica": replica} if numbered else {}
            self.add(Part(part, work, args, kwargs | number, served=False))
        self._replicas[name] = names
        self.leads.update(names)

    def pin(self, name: str, node: int) -> None:
        """On SLURM, run a part, or every copy of a function, on this node. The first node is 0."""
        if name not in (known := [*self.parts, *self._replicas]):
            raise ConfigError(f"The program has no part named {name}. {suggest(name, known)}")
        if not isinstance(node, int) or node < 0:
            raise ConfigError(f"{name} cannot be pinned to {node!r}. Give a node's number, from 0.")
        self._pins |= dict.fromkeys(self._replicas.get(name, [name]), node)

    def run(
        self,
        launcher: str = "local",
        transport: str = "zeromq",
        *,
        slurm: Mapping[str, object] | None = None,
        folder: str | Path = ".",
        interface: str | None = None,
    ) -> dict[str, list[Any]]:
        """Run until every spawned function has returned, and give their results by name.

        If a part raises or dies, the others are stopped and `PartFailed` is raised. The launcher
        "slurm" takes a run's `slurm` settings, a `folder` that all nodes see, and the network
        `interface` that they listen on.
        """
        if not self.leads:
            raise ConfigError("The program has no work to wait for. Add some with program.spawn.")
        check_transport(transport)
        job, config = self.job(transport), program_settings(slurm or {}, launcher)
        if transport == "moolib" and launcher != "inline":
            print(MOOLIB_WARNING, file=sys.stderr)
        if launcher == "slurm":
            shared = Path(folder).expanduser().absolute()
            results = run_on_slurm(job, config, self._pins, shared, interface)
            if config.dry_run:
                return {}
        else:
            with contextlib.closing(open_launcher(launcher)) as opened:
                results = opened.run(job)
        return {name: [results[part] for part in parts] for name, parts in self._replicas.items()}

    def job(self, transport: str = "zeromq") -> Job:
        """The program in the form that a launcher runs."""
        return Job(list(self.parts.values()), self.leads, transport=transport)

    def add(self, part: Part) -> None:
        """Add a part that needs more than `serve` can say, such as a saved state."""
        check_name(part.name)
        if part.name in self.parts:
            raise ConfigError(f"The program already has a part named {part.name}. Rename one.")
        self.parts[part.name] = part


def check_name(name: str) -> None:
    """A part's name is also the name of its log file."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise ConfigError(f"{name!r} cannot name a part. Use up to 100 letters, digits, _ . or -.")


def open_launcher(name: str, preload: Sequence[str] = ()) -> Launcher:
    """A launcher by name. `preload` names modules that its processes will need."""
    if name == "inline":
        return InlineLauncher()
    if name == "local":
        return LocalLauncher(preload)
    raise ConfigError(f"Unknown launcher {name!r}. {suggest(name, ['local', 'inline', 'slurm'])}")

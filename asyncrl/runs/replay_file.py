"""Saves the replay buffer beside a run's checkpoints, and reads it back when the run resumes.

Each save adds a file in `replay/` with only the new steps, so that no save takes long. The index,
`replay.npz`, lists those files, oldest first, and holds the priorities. Each of `N` shards has
files of that form in `replay/shards-N/NUMBER/`.
"""

import shutil
import uuid
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from asyncrl.errors import ConfigError
from asyncrl.runs.files import check_format, replacing
from asyncrl.runs.migrations import migrate_config, migrate_replay

NAME, FOLDER = "replay.npz", "replay"
FORMAT = 2


class Part(msgspec.Struct, omit_defaults=True):
    """One file of steps, as the index lists it."""

    file: str
    steps: dict[str, int]
    """How many steps the file holds for each policy."""
    env_steps: int | None
    """The step of the first checkpoint that needs the file."""
    after_gap: bool = False
    """Whether the file before this one was lost."""


class ReplayFiles:
    """The files for resuming at `env_steps` with `config`. None changes before `commit`."""

    def __init__(self, run: Path, config: dict[str, Any], env_steps: int, shard: int = 0) -> None:
        others = (run / NAME).exists() or any((run / FOLDER).glob("shards-*"))
        self._folders = [run / FOLDER]
        if (shards := config["replay"].get("shards", 1)) > 1:
            run = run / FOLDER / f"shards-{shards}" / str(shard)
            self._folders += [run.parent, run, run / FOLDER]
        self._run, self._sources = run, _sources(config)
        self._parts: list[Part] = []
        self._listed: list[Part] = []
        """The parts that the index lists for this step, whether or not their files exist."""
        self._unused: list[str] = []
        """The files of steps that this run does not go on with."""
        self._lost: list[Part] = []
        """The listed parts whose files have been removed."""
        self.objection: str | None = None
        """The reason, if none of the saved steps can be used."""
        if not (run / NAME).exists():
            hint = "" if config["replay"]["save"] else ", as replay.save=true would have done"
            self.objection = "none was saved" + (
                f" with replay.shards={shards}" if others else hint
            )
            return
        index = migrate_replay(_read(run / NAME, arrays=False), NAME)
        saved = msgspec.convert(index["parts"], list[Part])
        self._parts = list(takewhile(lambda part: (part.env_steps or 0) <= env_steps, saved))
        self._is_latest = self._parts == saved
        if not self._parts:
            self.objection = f"{NAME} is from after this checkpoint"
        for key, values in _sources(migrate_config(index["sources"])).items():
            if values != self._sources[key]:
                self.objection, self._parts = f"{NAME} was filled with other {key} settings", []
        self._unused = [part.file for part in saved[len(self._parts) :]]
        self._listed = self._parts
        self._lost = [part for part in self._listed if not (run / part.file).exists()]
        self._parts = [part for part in self._listed if part not in self._lost]
        for before, part in pairwise(self._listed):
            if before in self._lost:
                part.after_gap = True
        if self._lost and not self._parts:
            self.objection = f"the files that {NAME} lists are missing"

    def check(self) -> None:
        """Refuse a damaged file before the run is changed, and warn of each file that is
        missing."""
        total = sum(map(_count, self._listed))
        for part in self._parts:
            if not _is_whole(path := self._run / part.file):
                if part.file == NAME:
                    raise _damaged(path)
                raise ConfigError(
                    f"{path} is damaged. It holds {_count(part):,} of replay's {total:,} steps. "
                    "Restore it from a copy, or remove just that file to go on with the others."
                )
        losses = [
            f"{self._run / part.file} is missing, so replay goes on without its "
            f"{_count(part):,} of {total:,} steps."
            for part in self._lost
        ]
        if self._parts and not _is_whole(self._run / NAME):
            losses.append(f"The priorities in {self._run / NAME} are damaged, and start equal.")
        for loss in losses:
            warnings.warn(loss, stacklevel=1)

    def read(self) -> Iterator[dict[str, Any]]:
        """Yield each file's steps by policy. Steps from a format 1 index must be added again."""
        loaded = dict[str, int]()  # By policy, the steps since the last gap.
        for part in self._parts:
            state = _read(self._run / part.file)["state"]
            if part.after_gap:
                loaded = {}
            for policy, steps in state.items():
                if steps:
                    loaded[policy] = loaded.get(policy, 0) + len(steps["fields"]["reward"])
                    # The links from the steps of a lost file would fall on those before it.
                    steps["ahead"] = steps["ahead"][-loaded[policy] :]
            yield state
        self._parts = [part for part in self._parts if part.file != NAME]

    def saved_steps(self, policy: str) -> int:
        return sum(part.steps.get(policy, 0) for part in self._parts)

    def priorities(self) -> dict[str, np.ndarray]:
        """The newest steps' priorities by policy, unless they belong to a later checkpoint."""
        if self.objection or not self._is_latest or not _is_whole(self._run / NAME):
            return {}
        state = _read(self._run / NAME)["state"]
        return {
            k: self._without_lost(k, x["priority"]) for k, x in state.items() if "priority" in x
        }

    def _without_lost(self, policy: str, priorities: np.ndarray) -> np.ndarray:
        if not self._lost:
            return priorities
        counts = [part.steps.get(policy, 0) for part in self._listed]
        kept = np.repeat([part not in self._lost for part in self._listed], counts)
        newest = min(len(kept), len(priorities))
        return priorities[len(priorities) - newest :][kept[len(kept) - newest :]]

    def add(self, state: Mapping[str, object], steps: dict[str, int]) -> None:
        for folder in self._folders:  # Never the run's own, which may have been moved.
            folder.mkdir(exist_ok=True)
        _write(self._run / (name := f"{FOLDER}/{uuid.uuid4().hex[:16]}.npz"), {}, state)
        self._parts.append(Part(name, steps, env_steps=None))

    def label(self, env_steps: int) -> None:
        """Assign the files that were added since the last call to the checkpoint of that step."""
        for part in self._parts:
            if part.env_steps is None:
                part.env_steps = env_steps

    def commit(
        self, env_steps: int, held: dict[str, int], priorities: Mapping[str, object]
    ) -> None:
        """Write the index, and remove each file that has none of a policy's newest `held` steps."""
        self.label(env_steps)
        self._set_aside()
        kept, lacking = list[Part](), dict(held)
        for part in reversed(self._parts):
            if any(count > 0 for count in lacking.values()):
                kept.append(part)
                lacking = {key: x - part.steps.get(key, 0) for key, x in lacking.items()}
        self._parts = kept[::-1]
        state = {policy: {"priority": x} for policy, x in priorities.items()}
        _write(self._run / NAME, {"sources": self._sources, "parts": self._parts}, state)
        listed = {self._run / part.file for part in kept}
        for path in set((self._run / FOLDER).glob("*")) - listed:
            if path.is_file():
                path.unlink()

    def _set_aside(self) -> None:
        """Move the unused files to a folder of their own, with a copy of the index."""
        if not self._unused:
            return
        folder = self._run / FOLDER / f"superseded-{uuid.uuid4().hex[:8]}"
        (folder / FOLDER).mkdir(parents=True)
        shutil.copyfile(self._run / NAME, folder / NAME)
        for path in (self._run / name for name in self._unused if name != NAME):
            if path.exists():
                path.rename(folder / FOLDER / path.name)
        self._unused = []


def _sources(config: dict[str, Any]) -> dict[str, object]:
    """The settings that decide what a step holds."""
    env = {key: x for key, x in config["env"].items() if key != "threads"}
    return msgspec.json.decode(msgspec.json.encode({"env": env, "loop": config.get("loop")}))


def _write(path: Path, index: dict[str, object], state: object) -> None:
    """Save `state`, which is arrays in dicts, tuples and lists, with JSON that says how they
    nest."""
    arrays: dict[str, Any] = {}

    def describe(value: object) -> list[object]:
        if isinstance(value, dict):
            return ["dict", [[key, describe(x)] for key, x in value.items()]]
        if isinstance(value, tuple | list):
            return ["tuple", list(map(describe, value))]
        arrays[name := str(len(arrays))] = value
        return ["array", name]

    text = msgspec.json.encode(index | {"format": FORMAT, "state": describe(state)})
    with replacing(path) as file:
        np.savez(file, index=np.frombuffer(text, np.uint8), **arrays)


def _read(path: Path, arrays: bool = True) -> dict[str, Any]:
    def rebuild(kind: str, content: Any) -> object:
        if kind == "dict":
            return {key: rebuild(*x) for key, x in content}
        return tuple(rebuild(*x) for x in content) if kind == "tuple" else archive[content]

    try:
        with np.load(path) as archive:
            index = msgspec.json.decode(archive["index"].tobytes())
            check_format(index, path, FORMAT)
            return index | {"state": rebuild(*index["state"]) if arrays else None}
    except (ConfigError, MemoryError, PermissionError):
        raise
    except Exception:  # zipfile and numpy raise a dozen kinds, by which byte is wrong.
        raise _damaged(path) from None


def _is_whole(path: Path) -> bool:
    """Also test the archive, since numpy can stop reading an array before its checksum."""
    try:
        _read(path)
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except ConfigError:
        return False


def _damaged(path: Path) -> ConfigError:
    then = "refill its replay buffer" if path.name == NAME else "go on with replay's other files"
    return ConfigError(f"{path} is damaged. Remove it, and the run will {then}.")


def _count(part: Part) -> int:
    return sum(part.steps.values())

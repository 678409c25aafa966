"""`Run`, through which users and the rest of the package read a run's folder."""

import datetime
import hashlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from asyncrl.errors import ConfigError, suggest
from asyncrl.runs import index
from asyncrl.runs.artifacts import PULLED
from asyncrl.runs.files import FORMAT, PathLike, absolute, check_format, read_yaml
from asyncrl.runs.metrics import MetricsFile, Row
from asyncrl.runs.migrations import migrate_config
from asyncrl.runs.record import H, Head, Outcome, Record, env_label, read
from asyncrl.runs.secrets import scrub


class Run:
    """A run on disk, by its folder or its id: its `dir`, `config`, `summary` and `metrics`."""

    def __init__(self, folder: "PathLike | Run") -> None:
        self.dir: Path = folder.dir if isinstance(folder, Run) else absolute(folder)
        """Its folder, as an absolute path."""
        if not self.dir.exists():
            self.dir = index.lookup(os.fspath(folder)) or self.dir
        if self.dir.suffix == ".pt":
            raise ConfigError(f"{folder} is a checkpoint. Give its run, and it as --checkpoint.")
        if not (self.dir / "config.yaml").is_file():
            near = self.dir if self.dir.is_dir() else self.dir.parent
            runs = [os.path.relpath(path.parent) for path in near.glob("*/config.yaml")]
            if index.is_prefix(os.fspath(folder)) and not self.dir.exists():
                raise ConfigError(f"No run here has the id {folder}. See: asyncrl runs list")
            raise ConfigError(
                f"{folder} is not a run folder: it has no config.yaml. "
                + (suggest(folder, runs) if runs else "Give the run.dir of a training run.")
            )

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, with the values that the run was last trained with."""
        return migrate_config(read_yaml(self.dir / "config.yaml"))

    @property
    def summary(self) -> dict[str, Any]:
        """The run's status and latest figures, from summary.json."""
        path = self.dir / "summary.json"
        try:
            summary = msgspec.json.decode(path.read_bytes())
        except (OSError, msgspec.DecodeError) as error:
            if isinstance(error, PermissionError) or not (self.dir / "checkpoints").is_dir():
                raise ConfigError(f"{path} cannot be read: {error}") from None
            return self._rebuilt_summary()
        check_format(summary, path)
        return summary

    @property
    def metrics(self) -> list[Row]:
        """The rows of metrics.jsonl."""
        return MetricsFile(self.dir).read_new()

    @property
    def id(self) -> str:
        """The run's id, which is the same in every copy and in every registry."""
        return self.head.id

    @property
    def head(self) -> Head:
        """The run's kind, name, env, inputs and outcome, from run.json and summary.json."""
        return self._read(Head)

    @property
    def record(self) -> Record:
        """The same as `head`, together with the run's starts and artifacts."""
        return self._read(Record)

    @property
    def pulled_id(self) -> str | None:
        """The id that the run was pulled as, or None if it did not come from a registry."""
        path = self.dir / PULLED
        return msgspec.json.decode(path.read_bytes())["id"] if path.exists() else None

    @property
    def evaluations(self) -> "list[Run]":
        """The tracked evaluations of this run, oldest first."""
        uses = [(x.input("evaluated"), folder) for x, folder in heads() if x.kind == "evaluation"]
        wanted = self.id
        return [Run(folder) for used, folder in reversed(uses) if used and used.id == wanted]

    def _rebuilt_summary(self) -> dict[str, object]:
        """Make a summary from the last metrics, since a power cut can leave the file empty."""
        last = {"env_steps": 0, "updates": 0, "episodes": 0, "return_mean": None}
        last |= {k: x for row in self.metrics[-1:] for k, x in row.items() if "/" not in k}
        return {"format": FORMAT, "name": self.dir.name, "status": "interrupted", **last}

    def _read(self, kind: type[H]) -> H:
        try:
            found = read(self.dir, kind)
        except FileNotFoundError:
            found = msgspec.convert(msgspec.to_builtins(self._record_from_config()), kind)
        if (self.dir / "summary.json").exists():
            try:
                found.outcome = msgspec.convert(self.summary, Outcome)
            except msgspec.ValidationError as error:
                raise ConfigError(f"{self.dir}/summary.json cannot be read: {error}") from None
        return found

    def _record_from_config(self) -> Record:
        """Make a record in memory for a run that has no run.json."""
        config = read_yaml(path := self.dir / "config.yaml")
        return Record(
            id=hashlib.sha256(msgspec.json.encode([config, self.metrics[:1]])).hexdigest()[:16],
            kind="training",
            name=self.summary["name"] if (self.dir / "summary.json").exists() else self.dir.name,
            library="asyncrl",
            env=scrub(env_label(config.get("env", {}))),
            created=datetime.datetime.fromtimestamp(path.stat().st_mtime, datetime.UTC).isoformat(),
        )

    def __fspath__(self) -> str:
        return str(self.dir)

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r})"


def heads(folders: Sequence[Path] | None = None) -> list[tuple[Head, Path]]:
    """The head and the folder of each of those runs, or of all this user's runs, newest first."""
    found = []
    for folder in index.folders() if folders is None else folders:
        try:
            found += [(Run(folder).head, folder)] if (folder / "config.yaml").exists() else []
        except (ConfigError, OSError) as error:
            warnings.warn(f"{folder} is left out: {error}", stacklevel=1)
    return sorted(found, key=lambda pair: pair[0].created, reverse=True)

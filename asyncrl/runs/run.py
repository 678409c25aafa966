"""A run's folder."""

import contextlib
import fcntl
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml

from asyncrl.errors import ConfigError, suggest
from asyncrl.runs import index
from asyncrl.runs.files import FORMAT, check_format, replacing
from asyncrl.runs.metrics import MetricsFile
from asyncrl.runs.record import Head


class Run:
    """A run on disk, by its folder or its id: its `dir`, `config`, `summary` and `metrics`."""

    def __init__(self, folder: "str | os.PathLike[str] | Run") -> None:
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
        """Every setting, as it was last trained with."""
        return read_yaml(self.dir / "config.yaml")

    @property
    def summary(self) -> dict[str, Any]:
        """Its status and latest figures, from summary.json."""
        path = self.dir / "summary.json"
        try:
            summary = msgspec.json.decode(path.read_bytes())
        except (OSError, msgspec.DecodeError) as error:
            raise ConfigError(f"{path} cannot be read: {error}") from None
        check_format(summary, path)
        return summary

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return MetricsFile(self.dir).read_new()

    @property
    def id(self) -> str:
        """The same in every copy, and in every registry."""
        from asyncrl.runs import tracking

        return tracking.describe(self.dir, Head).id

    @property
    def evaluations(self) -> "list[Run]":
        """The tracked evaluations of this run, oldest first."""
        from asyncrl.runs import tracking

        wanted, heads = self.id, reversed(tracking.heads())
        uses = [(head.input("evaluated"), x) for head, x in heads if head.kind == "evaluation"]
        return [Run(folder) for used, folder in uses if used and used.id == wanted]

    def __fspath__(self) -> str:
        return str(self.dir)

    def __repr__(self) -> str:
        return f"Run({str(self.dir)!r})"


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()


def flatten(config: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    flat: dict[str, Any] = {}
    for key, x in config.items():
        flat |= flatten(x, f"{prefix}{key}.") if isinstance(x, dict) else {f"{prefix}{key}": x}
    return flat


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold settings, as `key: value` lines.")
    return content


def write_config(folder: Path, config: dict[str, Any]) -> None:
    with replacing(folder / "config.yaml") as file:
        yaml.safe_dump(config, file, sort_keys=False, encoding="utf-8", allow_unicode=True)


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    with replacing(folder / "summary.json", durable=summary["status"] != "running") as file:
        file.write(msgspec.json.format(msgspec.json.encode({"format": FORMAT, **summary})) + b"\n")


def check_unused(folder: Path, key: str = "run.dir") -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        resumable = key == "run.dir" and (folder / "config.yaml").exists()
        raise ConfigError(
            f"{folder} already exists, and is never overwritten. Choose another {key}"
            + (f", or go on with: asyncrl resume {folder}" if resumable else ".")
        )


def new_folder(wanted: str | None, name: str) -> Path:
    """An empty folder: the `wanted` one, or else a new one in runs/."""
    try:
        if wanted is not None:
            check_unused(absolute(wanted))
            absolute(wanted).mkdir(parents=True, exist_ok=True)
            return absolute(wanted)
        stem = time.strftime("runs/%Y%m%d-%H%M%S-") + re.sub(r"[^\w.-]+", "-", name)[:60]
        for number in itertools.count(1):
            folder = absolute(stem if number == 1 else f"{stem}-{number}")
            folder.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
    except OSError as error:
        raise ConfigError(f"The run folder cannot be made: {error}. Set run.dir.") from None
    return folder


@contextlib.contextmanager
def locked(
    folder: Path, patience: float = 0.5, busy: str = "is still being trained. Stop that run first."
) -> Iterator[None]:
    """Hold a run for one trainer. The lock goes with the process, however that ends.

    It waits `patience` seconds, because `asyncrl status` takes the lock for a moment.
    """
    try:
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise ConfigError(f"{folder} cannot be written to: {error.strerror}.") from None
    with lock:
        deadline = time.monotonic() + patience
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise ConfigError(f"{folder} {busy}")
            time.sleep(0.05)
        yield

"""Making, holding and writing a run's folder."""

import contextlib
import itertools
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import msgspec
import yaml

from asyncrl.errors import ConfigError
from asyncrl.runs.files import FORMAT, absolute, replacing


def write_config(folder: Path, config: dict[str, Any]) -> None:
    with replacing(folder / "config.yaml") as file:
        yaml.safe_dump(config, file, sort_keys=False, encoding="utf-8", allow_unicode=True)


def write_summary(folder: Path, summary: dict[str, Any]) -> None:
    with replacing(folder / "summary.json", durable=summary["status"] != "running") as file:
        file.write(msgspec.json.format(msgspec.json.encode({"format": FORMAT, **summary})) + b"\n")


def mark_failed(folder: Path, summary: dict[str, Any], cause: Exception) -> None:
    with contextlib.suppress(OSError):  # A full disk must not hide the cause.
        (folder / "logs").mkdir(exist_ok=True)
        (folder / "logs" / "error.log").write_text(f"{cause}\n", "utf-8", "backslashreplace")
    with contextlib.suppress(OSError):
        write_summary(folder, summary | {"status": "failed"})


def check_unused(folder: Path, key: str = "run.dir") -> None:
    """Hydra puts its `output_subdir` and a log in its output folder before it starts the job."""
    hydras = [folder / ".hydra", *(x.parent for x in folder.glob("*/overrides.yaml"))]
    others = (x for x in folder.glob("*") if x not in hydras and x.suffix != ".log")
    if folder.exists() and (not folder.is_dir() or any(others)):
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
        name = name.encode(encoding := sys.getfilesystemencoding(), "replace").decode(encoding)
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
        held = filelock.FileLock(folder / ".lock").acquire(patience)
    except filelock.Timeout:
        raise ConfigError(f"{folder} {busy}") from None
    except OSError as error:
        raise ConfigError(f"{folder} cannot be written to: {error.strerror}.") from None
    with held:
        yield


def saving(folder: Path) -> filelock.BaseFileLock:
    """A learner holds this. It outlives a launcher that is killed, for as long as it saves."""
    return filelock.FileLock(folder / ".saving")

"""Creates and locks a run's folder, and writes its config.yaml and summary.json. Everything that
starts a run uses these functions; `Run` reads the files."""

import contextlib
import itertools
import re
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
import yaml

from asyncrl.errors import ConfigError
from asyncrl.runs.files import FORMAT, absolute, replacing, write_json

LIVE = ".live"
"""The folder of a live run that has a folder for its current attempt."""
WATCH = "watch"
"""The folder of an attempt through which `asyncrl top` and `asyncrl trace` ask its launchers."""


def write_config(folder: Path, config: Mapping[str, object]) -> None:
    with replacing(folder / "config.yaml") as file:
        yaml.safe_dump(config, file, sort_keys=False, encoding="utf-8", allow_unicode=True)


def write_summary(folder: Path, summary: Mapping[str, object]) -> None:
    has_ended = summary["status"] != "running"
    write_json(folder / "summary.json", {"format": FORMAT, **summary}, durable=has_ended)


def mark_failed(folder: Path, summary: Mapping[str, object], cause: Exception) -> None:
    with contextlib.suppress(OSError):  # A full disk must not hide the cause.
        (folder / "logs").mkdir(exist_ok=True)
        (folder / "logs" / "error.log").write_text(f"{cause}\n", "utf-8", "backslashreplace")
    with contextlib.suppress(OSError):
        write_summary(folder, {**summary, "status": "failed"})


def check_unused(folder: Path, key: str = "run.dir") -> None:
    """Refuse a folder with any content but what Hydra puts there before it starts a job."""
    of_hydra = [folder / ".hydra", *(x.parent for x in folder.glob("*/overrides.yaml"))]
    others = (x for x in folder.glob("*") if x not in of_hydra and x.suffix != ".log")
    if folder.exists() and (not folder.is_dir() or any(others)):
        resumable = key == "run.dir" and (folder / "config.yaml").exists()
        raise ConfigError(
            f"{folder} already exists, and is never overwritten. Choose another {key}"
            + (f", or go on with: asyncrl resume {folder}" if resumable else ".")
        )


def new_folder(wanted: str | None, name: str) -> Path:
    """Make the empty folder `wanted`, or else one in runs/ named after the time and `name`."""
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
    """Hold a folder for one process. The lock is freed when the process ends, however it ends.

    This waits `patience` seconds, because `asyncrl status` takes the lock for a moment. `busy` ends
    the error message if the wait fails.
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
    """The lock that a learner holds, so that a resume waits for the last save of a killed run."""
    return filelock.FileLock(folder / ".saving")

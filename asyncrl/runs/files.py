"""What all the files of a run have in common: atomic writes, locks and a format version."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from asyncrl.errors import ConfigError

FORMAT = 1
"""The version of the run folder, in summary.json, and of its files other than checkpoints."""


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one. A `durable` one also outlasts a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            error.errno,
            f"{error.strerror}, so {path} was not written. Earlier checkpoints are whole: "
            "free some space, and use asyncrl resume",
        ) from None
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def exclusively(cache: Path) -> Iterator[None]:
    """Other processes wait to use this folder of a cache."""
    cache.mkdir(parents=True, exist_ok=True)
    with cache.with_name(f"{cache.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def check_format(content: Any, path: Path, newest: int = FORMAT) -> None:
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, int):
        raise ConfigError(f"{path} was not written by asyncrl: it has no format version.")
    if found > newest:
        raise ConfigError(
            f"{path} has format {found}, and this asyncrl reads up to {newest}. Upgrade asyncrl."
        )

"""Atomic writes, format checks and path handling, for all code that stores a run's files."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import msgspec
import yaml

from asyncrl.errors import ConfigError, writing

PathLike = str | os.PathLike[str]

FORMAT = 1
"""The version of the run folder, in summary.json, and of its files other than checkpoints."""


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True, shared: bool = False) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` when the block ends, so readers never see a partial one.

    A `durable` file also outlasts a power cut. Several processes may write a `shared` file at once.
    """
    partial = path.with_name(f".{uuid.uuid4().hex if shared else path.name}.partial")
    try:
        with writing(path), partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if shared or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            error.errno,
            f"{error.strerror}, so {path} was not written. Earlier checkpoints are whole: "
            "make room for it, and use asyncrl resume",
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: object, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")


def exclusively(cache: Path) -> filelock.BaseFileLock:
    """Make a folder of a cache, and return the lock that gives one process the use of it."""
    cache.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(cache.with_name(f"{cache.name}.lock"))


def check_format(content: object, path: object, newest: int = FORMAT) -> None:
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, int):
        raise ConfigError(f"{path} was not written by asyncrl: it has no format version.")
    if found > newest:
        raise ConfigError(
            f"{path} has format {found}, and this asyncrl reads up to {newest}. Upgrade asyncrl."
        )


def absolute(path: PathLike) -> Path:
    try:
        os.fsencode(path)
    except UnicodeEncodeError as error:
        raise ConfigError(
            f"The path {path} cannot be written in this locale's encoding, {error.encoding}. "
            "Set PYTHONUTF8=1, or choose another path."
        ) from None
    return Path(path).expanduser().absolute()


def flatten(config: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    """Turn nested dicts into one dict with dotted keys."""
    flat: dict[str, object] = {}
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

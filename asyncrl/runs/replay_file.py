"""A run's saved replay buffer. It can fill most of the memory, so it is never copied whole."""

import zipfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from asyncrl.errors import ConfigError
from asyncrl.runs.files import FORMAT, check_format, replacing

NAME = "replay.npz"


def write(run: Path, env_steps: int, state: Any) -> None:
    """`state` is arrays in dicts, tuples and lists. `index` is JSON that says how they nest."""
    arrays: dict[str, Any] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, dict):
            return ["dict", [[key, describe(x)] for key, x in value.items()]]
        if isinstance(value, tuple | list):
            return ["tuple", list(map(describe, value))]
        arrays[name := str(len(arrays))] = value
        return ["array", name]

    index = {"format": FORMAT, "env_steps": env_steps, "state": describe(state)}
    with replacing(run / NAME) as file:
        np.savez(file, index=np.frombuffer(msgspec.json.encode(index), np.uint8), **arrays)


def usable(run: Path, env_steps: int) -> bool:
    """Whether there is one that is no later than the step that the run goes on from."""
    return (run / NAME).exists() and _load(run, "env_steps") <= env_steps


def read(run: Path) -> Any:
    return _load(run, "state")


def _load(run: Path, key: str) -> Any:
    def rebuild(kind: str, content: Any) -> Any:
        if kind == "dict":
            return {key: rebuild(*x) for key, x in content}
        return tuple(rebuild(*x) for x in content) if kind == "tuple" else arrays[content]

    try:
        with np.load(run / NAME) as arrays:
            index = msgspec.json.decode(arrays["index"].tobytes())
            check_format(index, run / NAME)
            return rebuild(*index[key]) if key == "state" else index[key]
    except ConfigError:
        raise
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
        raise ConfigError(
            f"{run / NAME} is damaged. Remove it, and the run will refill its replay buffer."
        ) from None

"""A run's saved replay buffer. It can fill most of the memory, so it is never copied whole."""

import zipfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from asyncrl.errors import ConfigError
from asyncrl.runs.files import FORMAT, check_format, replacing
from asyncrl.runs.migrations import migrate_config

NAME = "replay.npz"
_SOURCES = "env", "loop"
"""The settings that decide what a step holds."""


def write(run: Path, env_steps: int, config: dict[str, Any], state: Any) -> None:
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
    index["sources"] = {key: config.get(key) for key in _SOURCES}
    with replacing(run / NAME) as file:
        np.savez(file, index=np.frombuffer(msgspec.json.encode(index), np.uint8), **arrays)


def objection(run: Path, env_steps: int, config: dict[str, Any]) -> str | None:
    """Why a run with this config cannot go on from that step with saved replay, if it cannot."""
    if not (run / NAME).exists():
        return "none was saved, as replay.save=true would have done"
    if (saved := _load(run, "env_steps")) > env_steps:
        return f"{NAME} is from the later step {saved:,}"
    for key, values in migrate_config(_load(run, "sources")).items():
        if values != msgspec.json.decode(msgspec.json.encode(config.get(key))):
            return f"{NAME} was filled with other {key} settings"
    return None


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

"""Finds this user's runs by id, wherever their folders are: a folder of links, named by id."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from asyncrl.errors import ConfigError
from asyncrl.runs import record

INPUTS = "inputs"
"""Where a pulled run keeps those that it depends on."""


def home() -> Path:
    return Path(os.environ.get("ASYNCRL_HOME") or "~/.asyncrl").expanduser().absolute()


def add(folder: Path, id: str) -> None:
    """A copy does not displace its original. A home that cannot be written stops no run."""
    if find(id) is None:
        with contextlib.suppress(OSError):
            (home() / "index").mkdir(parents=True, exist_ok=True)
            (home() / "index" / id).unlink(missing_ok=True)
            (home() / "index" / id).symlink_to(folder)


def find(id: str, beside: Path | None = None) -> Path | None:
    """The folder of a run. Those that were pulled with the run in `beside` come first."""
    near = [beside / INPUTS / id, beside.parent / id] if beside else []
    for folder in [*near, *_targets([home() / "index" / id])]:
        with contextlib.suppress(OSError, ConfigError):
            if not (folder / record.NAME).exists() and (folder / "config.yaml").exists():
                return folder  # From before there were records.
            if record.read(folder, record.Head).id == id:
                return folder
    return None


def lookup(prefix: str) -> Path | None:
    found = {x.name: find(x.name) for x in _links(prefix)} if is_prefix(prefix) else {}
    return found.get(only([id for id, folder in found.items() if folder], prefix) or "")


def is_prefix(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{6,16}", text))


def only(ids: list[str], prefix: str) -> str | None:
    if len(ids) > 1:
        raise ConfigError(f"Several runs start with {prefix}: {', '.join(ids[:5])}. Give more.")
    return ids[0] if ids else None


def folders() -> list[Path]:
    """Some may since have been removed."""
    return list(dict.fromkeys(_targets(_links(""))))


def _links(prefix: str) -> Iterable[Path]:
    return (home() / "index").glob(f"{prefix}*")


def _targets(links: Iterable[Path]) -> Iterable[Path]:
    for link in links:
        with contextlib.suppress(OSError):
            yield link.readlink()

"""Finds this user's runs by id. `$ASYNCRL_HOME/index` has a link to each run's folder, named by the
run's id. A run is added when it starts or is pulled, and `Run(id)` looks it up."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from asyncrl.errors import ConfigError
from asyncrl.runs import record

INPUTS = "inputs"
"""The folder in which a pulled run keeps the runs that it depends on."""


def home() -> Path:
    return Path(os.environ.get("ASYNCRL_HOME") or "~/.asyncrl").expanduser().absolute()


def add(folder: Path, id: str) -> None:
    """Link an id to a folder, unless it leads to a run already. A failure to write is ignored."""
    if find(id) is None:
        with contextlib.suppress(OSError):
            (home() / "index").mkdir(parents=True, exist_ok=True)
            (home() / "index" / id).unlink(missing_ok=True)
            (home() / "index" / id).symlink_to(folder)


def find(id: str, beside: Path | None = None) -> Path | None:
    """The folder of the run with that id. Runs that were pulled with the run `beside` come
    first."""
    near = [beside / INPUTS / id, beside.parent / id] if beside else []
    for folder in [*near, *_targets([home() / "index" / id])]:
        with contextlib.suppress(OSError, ConfigError):
            if not (folder / record.NAME).exists() and (folder / "config.yaml").exists():
                return folder  # Without a run.json, the folder has no stored id to check.
            if record.read(folder, record.Head).id == id:
                return folder
    return None


def lookup(prefix: str) -> Path | None:
    links = home().glob(f"index/{prefix}*") if is_prefix(prefix) else ()
    found = {link.name: find(link.name) for link in links}
    return found.get(only([id for id, folder in found.items() if folder], prefix) or "")


def is_prefix(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{6,16}", text))


def only(ids: list[str], prefix: str) -> str | None:
    """The one id that matched `prefix`, or None if none did. Several matches are an error."""
    if len(ids) > 1:
        raise ConfigError(f"Several runs start with {prefix}: {', '.join(ids[:5])}. Give more.")
    return ids[0] if ids else None


def folders() -> list[Path]:
    """The folders of all indexed runs, including those that have since been removed."""
    return list(dict.fromkeys(_targets(home().glob("index/*"))))


def _targets(links: Iterable[Path]) -> Iterable[Path]:
    for link in links:
        with contextlib.suppress(OSError):
            yield link.readlink()

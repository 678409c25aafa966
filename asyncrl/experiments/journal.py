"""sweep.json: the command that made a sweep, its trials, and what was decided about them.

A trial is written here before it starts. How far it has come is in its own run folder.
"""

import contextlib
import json
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from asyncrl.errors import ConfigError
from asyncrl.runs.files import FORMAT, check_format, replacing
from asyncrl.runs.folder import locked
from asyncrl.runs.secrets import hide

NAME = "sweep.json"

Kind = Literal["train", "tune", "pbt"]


class Entry(Struct, omit_defaults=True):
    dir: str
    """Its run folder, from the sweep's."""
    settings: dict[str, Any] = {}
    """Those in which it differs from the other trials."""
    steps: int | None = None
    """Its `stop.steps`."""
    verdict: Literal["pruned", "replaced"] | None = None
    error: str | None = None
    score: float | None = None
    """Its latest value of the sweep's metric, for the table."""
    parent: str | None = None
    """The `dir` of the trial that it is a copy of."""
    born: int = 0
    """The step at which that copy was made."""


class Journal(Struct, kw_only=True):
    format: int = FORMAT
    kind: Kind = "train"
    command: list[str] = []
    cwd: str = "."
    metric: str | None = None
    lowest: bool | None = None
    """Whether a lower `metric` is better. Earlier versions did not record it."""
    fixed: dict[str, Any] = {}
    """What may not change when a search goes on."""
    generation: int = 0
    """How many of a population's have been ranked."""
    trials: list[Entry] = []


def read(root: Path) -> Journal:
    try:
        journal = msgspec.convert(json.loads((root / NAME).read_bytes()), Journal)
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"{root / NAME} is damaged ({error}). Repair or remove it.") from None
    check_format({"format": journal.format}, root / NAME)
    return journal


def write(root: Path, journal: Journal) -> None:
    """With `json`, because msgspec cannot write a path that the locale could not decode."""
    with replacing(root / NAME) as file:
        file.write(json.dumps(msgspec.to_builtins(journal), indent=2).encode() + b"\n")


def check_root(root: Path, kind: Kind) -> None:
    """A sweep takes a new folder, or its own. One with only numbered runs counts as its own."""
    if (root / NAME).exists():
        if (found := read(root).kind) != kind:
            raise ConfigError(f"{root} was made by asyncrl {found}. Choose another run.dir.")
    elif root.exists() and not (kind == "train" and (root / "0/config.yaml").exists()):
        others = (x for x in root.glob("*") if x.name not in (".lock", f".{NAME}.partial"))
        if not root.is_dir() or any(others):
            raise ConfigError(
                f"{root} already exists, and is never overwritten. Choose another run.dir."
            )


@contextlib.contextmanager
def holding(root: Path, kind: Kind) -> Iterator[Journal]:
    """The sweep's journal, for one command at a time."""
    check_root(root, kind)
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"The sweep's folder cannot be made: {error}. Set run.dir.") from None
    with locked(root, busy="is in use by another command. Stop that one first."):
        journal = read(root) if (root / NAME).exists() else Journal(kind=kind)
        journal.command, journal.cwd = hide(sys.argv[1:]), str(Path.cwd())
        try:
            yield journal
        except KeyboardInterrupt as interrupt:
            state = str(interrupt).partition("To go on")[0].strip()
            again = f"To go on: asyncrl resume {shlex.quote(str(root))}"
            raise KeyboardInterrupt(f"{state} {again}".strip()) from None

"""sweep.json: the command that made a sweep, its trials, and what was decided about them.

A trial is written here before it starts. How far it has come is in its own run folder.
"""

import json
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from asyncrl.errors import ConfigError
from asyncrl.runs.files import FORMAT, check_format, replacing

NAME = "sweep.json"

Kind = Literal["train", "tune", "pbt"]


class Entry(Struct, omit_defaults=True):
    """What the journal records about one trial."""

    dir: str
    """The trial's run folder, relative to the sweep's folder."""
    settings: dict[str, object] = {}
    """The settings in which this trial differs from the other trials."""
    steps: int | None = None
    """The trial's `stop.steps`."""
    verdict: Literal["pruned", "replaced"] | None = None
    error: str | None = None
    score: float | None = None
    """The trial's latest value of the sweep's metric."""
    parent: str | None = None
    """In a population, the `dir` of the member that this one was copied from."""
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
    fixed: dict[str, object] = {}
    """The settings and options that may not change when a search is resumed."""
    generation: int = 0
    """How many generations of a population have been ranked."""
    trials: list[Entry] = []


def read(root: Path) -> Journal:
    try:
        journal = msgspec.convert(json.loads((root / NAME).read_bytes()), Journal)
    except (ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"{root / NAME} is damaged ({error}). Repair or remove it.") from None
    check_format({"format": journal.format}, root / NAME)
    return journal


def write(root: Path, journal: Journal) -> None:
    """This uses `json`, because msgspec cannot write a path that the locale could not decode."""
    with replacing(root / NAME) as file:
        file.write(json.dumps(msgspec.to_builtins(journal), indent=2).encode() + b"\n")


def check_root(root: Path, kind: Kind) -> None:
    """Refuse a folder unless it is new, or holds this kind of sweep or a grid's numbered runs."""
    if (root / NAME).exists():
        if (found := read(root).kind) != kind:
            raise ConfigError(f"{root} was made by asyncrl {found}. Choose another run.dir.")
    elif root.exists() and not (kind == "train" and (root / "0/config.yaml").exists()):
        others = (x for x in root.glob("*") if x.name not in (".lock", f".{NAME}.partial"))
        if not root.is_dir() or any(others):
            raise ConfigError(
                f"{root} already exists, and is never overwritten. Choose another run.dir."
            )

"""The files of a run that travel with it, by content hash."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from asyncrl.runs import index, record
from asyncrl.runs.metrics import CONVERSATIONS
from asyncrl.runs.record import Artifact

PULLED = "pulled.json"

_LOCAL = {record.NAME, PULLED, index.INPUTS, "code", "jobs.json", "logs", "replay.npz", "slurm"}
_LOCAL |= {"replay", "sweep.json", "tensorboard"}
_LOCAL |= {CONVERSATIONS}  # What tools have said may be private.


def travels(path: str) -> bool:
    """False for what is hidden, such as a run's keys, or is of use on one machine only.

    Also for Python that a command in the run's folder would import unasked.
    """
    if not path.isprintable():
        return False
    parts = path.split("/")
    plain = all(0 < len(x.encode()) < 240 and x[0] != "." and x != "__pycache__" for x in parts)
    imported = path.endswith((".py", ".pyc", ".so")) and parts[0] not in ("modules", "files")
    return plain and parts[0] not in _LOCAL and not imported


def paths(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        named = {x: os.path.relpath(Path(parent, x), folder) for x in folders + files}
        folders[:] = [name for name in folders if travels(named[name])]
        for path in filter(travels, map(named.__getitem__, files)):
            if (folder / path).is_file() and not (folder / path).is_symlink():
                yield path


def describe(path: Path) -> Artifact:
    with path.open("rb") as file:
        return Artifact(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def collect(folder: Path) -> dict[str, Artifact]:
    return {name: describe(folder / name) for name in sorted(paths(folder))}

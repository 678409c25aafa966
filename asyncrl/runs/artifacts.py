"""Lists and hashes a run's artifacts, which are the files that `publish` sends to a registry."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from asyncrl.runs import index, record
from asyncrl.runs.metrics import CONVERSATIONS
from asyncrl.runs.record import Artifact

PULLED = "pulled.json"
"""The file that marks a run as pulled from a registry."""

_NEVER_PUBLISHED = {record.NAME, PULLED, index.INPUTS, "code", "jobs.json", "logs", "slurm"}
_NEVER_PUBLISHED |= {"replay", "replay.npz", "sweep.json", "tensorboard"}
_NEVER_PUBLISHED |= {CONVERSATIONS}  # What tools have said may be private.


def is_publishable(path: str) -> bool:
    """Whether a path within a run's folder may be sent to a registry, or fetched from one.

    Hidden files such as keys may not, nor files that are of use on one machine only, nor Python
    that a command started in the run's folder would import unasked.
    """
    if not path.isprintable():
        return False
    parts = path.split("/")
    plain = all(0 < len(x.encode()) < 240 and x[0] != "." and x != "__pycache__" for x in parts)
    imported = path.endswith((".py", ".pyc", ".so")) and parts[0] not in ("modules", "files")
    return plain and parts[0] not in _NEVER_PUBLISHED and not imported


def paths(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        named = {x: os.path.relpath(Path(parent, x), folder) for x in folders + files}
        folders[:] = [name for name in folders if is_publishable(named[name])]
        for path in (named[name] for name in files if is_publishable(named[name])):
            if (folder / path).is_file() and not (folder / path).is_symlink():
                yield path


def describe(path: Path) -> Artifact:
    with path.open("rb") as file:
        return Artifact(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def collect(folder: Path) -> dict[str, Artifact]:
    return {name: describe(folder / name) for name in sorted(paths(folder))}

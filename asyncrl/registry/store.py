"""The interface, limits and rules that the two kinds of registry share: a YAML file and a web
server. `publish` and `pull` reach either kind through `Store`."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Protocol

import msgspec

from asyncrl.errors import ConfigError
from asyncrl.runs.artifacts import is_publishable
from asyncrl.runs.files import replacing
from asyncrl.runs.record import Artifact, Head, Record

LARGEST_ARTIFACT = 2 * 10**9
LARGEST_RECORDS = 16 * 10**6
"""The limit in bytes on a YAML registry, and on the records of one request."""
LARGEST_CONFIG = 10**6
MOST_ARTIFACTS = 10_000
MOST_INPUTS = 1000
LONGEST_LABEL = 1000
LONGEST_NOTES = 10_000


class Source(Protocol):
    """Where records and their files are read from: a registry, or this user's run folders."""

    def get(self, id: str) -> Record | None:
        """Find a record by its id, or by the start of its id."""

    def read(self, artifact: Artifact) -> Iterator[bytes]: ...


class Store(Source, Protocol):
    def heads(self, limit: int, versioned: bool = False) -> list[Head]:
        """List runs, newest first. `versioned` keeps only the runs that are versions of agents."""

    def add(self, records: Sequence[Record], source: Source) -> list[str]:
        """Store all the records or none, and return the ids of those that were new or changed."""


def check(record: Record) -> None:
    """Refuse what could not be pulled safely."""
    for version in record.versions:
        if not re.fullmatch(r"\w[\w.-]{0,99}:\w[\w.-]{0,99}", version, re.ASCII):
            raise ConfigError(
                f"{version!r} is not AGENT:VERSION, as in walker:v1. Each may have letters, "
                "digits, dots, dashes and underscores."
            )
    labels = record.name, record.library, record.env or "", record.created, record.noted
    limits = {
        "artifacts": (len(record.artifacts), MOST_ARTIFACTS),
        "inputs": (len(record.inputs), MOST_INPUTS),
        "characters in a name": (max(map(len, labels)), LONGEST_LABEL),
        "characters of notes": (len(record.notes), LONGEST_NOTES),
    }
    for path, artifact in record.artifacts.items():
        inside = any(str(parent) in record.artifacts for parent in PurePosixPath(path).parents)
        if inside or len(path) > LONGEST_LABEL or not is_publishable(path):
            raise ConfigError(f"Run {record.id} has the path {path!r}, which no run may have.")
        largest = LARGEST_CONFIG if path == "config.yaml" else LARGEST_ARTIFACT
        limits[f"bytes in {path}"] = artifact.size, largest
    for path in filter(None, (each.file for each in record.inputs)):
        if not is_publishable(path):
            raise ConfigError(f"Run {record.id} has the input {path!r}, which no run may have.")
    for what, (found, limit) in limits.items():
        if found > limit:
            raise ConfigError(f"Run {record.id} has {found:,} {what}. The limit is {limit:,}.")
    if "config.yaml" not in record.artifacts:
        raise ConfigError(f"Run {record.id} has no config.yaml.")


def changes(
    records: Sequence[Record],
    stored: Callable[[str], Record | None],
    owner_of: Callable[[str], str | None],
) -> list[Record]:
    """The records that publishing would store. A registry gives its run by id and by version."""
    changed, owners = dict[str, Record](), dict[str, str]()
    for record in records:
        old = changed.get(record.id) or stored(record.id)
        if (new := _merged(old, record)) != old:
            changed[record.id] = new
        for version in record.versions:
            if (owner := owners.setdefault(version, owner_of(version) or record.id)) != record.id:
                raise ConfigError(f"{version} is already the run {owner}. Choose another version.")
    return list(changed.values())


def _merged(old: Record | None, new: Record) -> Record:
    """A run that has been resumed replaces its earlier state, and is never replaced by it."""
    check(new)
    if old is None:
        return new
    if any(a.time != b.time for a, b in zip(old.starts, new.starts, strict=False)):
        raise ConfigError(f"Run {new.id} was published from another copy, which went on otherwise.")
    kept, other = (old, new) if len(new.starts) < len(old.starts) else (new, old)
    if other.versions and not other.artifacts.items() <= kept.artifacts.items():
        raise ConfigError(
            f"Run {new.id} has changed, so it cannot be the version {other.versions[0]}, which "
            "never changes. To train on from a version, start a new run with init_from."
        )
    versions = list(dict.fromkeys(old.versions + new.versions))
    writer = old if new.notes in ("", old.notes) else new
    return msgspec.structs.replace(kept, versions=versions, notes=writer.notes, noted=writer.noted)


def lacking(records: Sequence[Record], folder: Path) -> set[Artifact]:
    """The records' artifacts that a folder of files named by hash lacks, or has cut short."""
    paths = {x: folder / x.sha256 for own in records for x in own.artifacts.values()}
    return {x for x, path in paths.items() if not path.exists() or path.stat().st_size != x.size}


def chunks_of(path: Path) -> Iterator[bytes]:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise ConfigError(f"The artifact {path} is missing. Keep it with its registry.") from None
    with file:
        yield from iter(lambda: file.read(1 << 20), b"")


def save(chunks: Iterable[bytes], artifact: Artifact, path: Path) -> None:
    """Write an artifact's file so that it appears whole and with the right hash, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with replacing(path, shared=True) as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
            if file.tell() > artifact.size:
                break
        if Artifact(digest.hexdigest(), file.tell()) != artifact:
            raise ConfigError(
                f"An artifact does not have its hash {artifact.sha256}, or its size: it is "
                "damaged or has been changed."
            )
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

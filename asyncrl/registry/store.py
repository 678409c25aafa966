"""What every registry has in common: its interface, its limits, and what publishing again does."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Protocol

import msgspec

from asyncrl.errors import ConfigError
from asyncrl.runs.artifacts import travels
from asyncrl.runs.files import replacing
from asyncrl.runs.record import Artifact, Head, Record

LARGEST_ARTIFACT = 2 * 10**9
LARGEST_RECORDS = 16 * 10**6
"""Bytes of a YAML registry, or of the records of one request."""
LARGEST_CONFIG = 10**6
MOST_ARTIFACTS = 10_000
MOST_INPUTS = 1000
LONGEST_LABEL = 1000
LONGEST_NOTES = 10_000


class Source(Protocol):
    def get(self, id: str) -> Record | None:
        """By its id, or the start of it."""

    def read(self, artifact: Artifact) -> Iterator[bytes]: ...


class Store(Source, Protocol):
    def heads(self, limit: int, versioned: bool = False) -> list[Head]:
        """Newest first."""

    def add(self, records: Sequence[Record], source: Source) -> list[str]:
        """All or none of them. Gives the ids of those that were new or changed."""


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
        if inside or len(path) > LONGEST_LABEL or not travels(path):
            raise ConfigError(f"Run {record.id} has the path {path!r}, which no run may have.")
        largest = LARGEST_CONFIG if path == "config.yaml" else LARGEST_ARTIFACT
        limits[f"bytes in {path}"] = artifact.size, largest
    for path in filter(None, (each.file for each in record.inputs)):
        if not travels(path):
            raise ConfigError(f"Run {record.id} has the input {path!r}, which no run may have.")
    for what, (found, limit) in limits.items():
        if found > limit:
            raise ConfigError(f"Run {record.id} has {found:,} {what}. The limit is {limit:,}.")
    if "config.yaml" not in record.artifacts:
        raise ConfigError(f"Run {record.id} has no config.yaml.")


def merged(old: Record | None, new: Record) -> Record:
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


def taken(version: str, owner: str) -> ConfigError:
    return ConfigError(f"{version} is already the run {owner}. Choose another version.")


def lacking(records: Sequence[Record], folder: Path) -> set[Artifact]:
    """Their artifacts that a folder of files named by hash does not have at their full size."""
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
    """The file appears whole, with the right hash and on the disk, or not at all."""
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

"""Identifies the weights and the dataset that a run started from by content, since paths change.
Comparisons use these digests to group runs, and leaderboards to spot other opponents."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from asyncrl.runs.record import Head
from asyncrl.runs.tracking import used_file

_DIGITS = 12


class Parent(NamedTuple):
    digest: str
    """The start of a checkpoint's hash, or of the id of the run that recorded a dataset."""
    name: str | None = None
    """What a reader is shown: the id of the checkpoint's run, or the dataset's name."""


def find(head: Head, settings: Mapping[str, object], files: Iterable[str]) -> dict[str, Parent]:
    """A run's parents by the setting that named each. `files` are the paths of its artifacts."""
    found = {}
    for used in head.inputs:
        if names_weights(used.role):
            found[used.role] = Parent((used.sha256 or used.id)[:_DIGITS], used.id)
        elif used.role == "algo.dataset":
            found[used.role] = Parent(used.id[:_DIGITS], str(settings.get(used.role)))
    keys = [key for key, x in settings.items() if x and names_weights(key) and key not in found]
    loose = [x[:_DIGITS] for x in loose_weights(head, files)]
    for key in keys if loose else ():
        # With several such files, only the paths say which file each setting named.
        is_clear = len(loose) == 1 and (len(keys) == 1 or not found)
        found[key] = Parent(loose[0] if is_clear else f"{settings[key]}@{'+'.join(loose)}")
    return found


def names_weights(key: str) -> bool:
    return key == "init_from" or (key.startswith("policies.") and key.endswith(".init_from"))


def loose_weights(head: Head, files: Iterable[str]) -> list[str]:
    """The hashes of the checkpoints that a run used and that lay outside any run's folder."""
    kept = {x.stem for x in map(Path, files) if x == used_file(Path(), x.stem)}
    return sorted(kept - {x.sha256 for x in head.inputs})

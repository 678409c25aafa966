"""Tracks the settings that a subclass or callback changes in a Learner, for its checkpoints."""

import copy
import dataclasses
import zlib
from typing import Any


class ChangedSettings:
    """Compares a Learner's `config` with the values that it had at first."""

    def __init__(self, config: object) -> None:
        self._first = copy_of(vars(config))
        self._names: set[str] = set()

    def of(self, config: object) -> dict[str, object]:
        """The settings that have changed, with their values. One that was changed back counts."""
        now = vars(config)
        self._names.update(name for name, x in self._first.items() if differs(x, now[name]))
        return {name: now[name] for name in sorted(self._names)}

    def digest(self) -> int:
        """A checksum of the settings that the Learner was made with."""
        return zlib.crc32(repr(self._first).encode())

    def state_dict(self, config: object) -> dict[str, list[object]]:
        return {name: [self._first[name], x] for name, x in self.of(config).items()}

    def load(self, config: object, state: dict[str, list[object]]) -> None:
        """A setting that a resume has overridden keeps the new value."""
        first = self._first
        kept = {k: x for k, (before, x) in state.items() if k in first and first[k] == before}
        vars(config).update(copy_of({name: first[name] for name in self.of(config)} | kept))
        self._names = set(kept)


def copy_of(value: Any) -> Any:
    """Copy lists, dicts and groups of settings. Other objects may not equal their own copies."""
    if type(value) is dict:
        return {key: copy_of(x) for key, x in value.items()}
    if type(value) is list:
        return [copy_of(x) for x in value]
    if dataclasses.is_dataclass(value) and (group := copy.deepcopy(value)) == value:
        return group
    return value


def differs(first: object, now: object) -> bool:
    return first is not now and bool(first != now)

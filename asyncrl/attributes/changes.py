"""Finds, for a checkpoint, how a user's object (the owner) differs from when it was made."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.attributes import arrays, generators, kinds
from asyncrl.attributes.arrays import Device
from asyncrl.attributes.kinds import Kind
from asyncrl.attributes.names import Names
from asyncrl.attributes.optimizers import Optimizer, settings_of
from asyncrl.attributes.paths import join, with_torch_parts
from asyncrl.attributes.rebuilding import Describer, Unsaveable

Entries = dict[str, dict[str, Any]]
"""What is saved for each path, such as `parts['a'].b`. An attribute may be `assigned` or `deleted`.
An object that the constructor made may have new `values`, `items`, a `generator` state or a
`state_dict`. The entry of the empty path has the `table` of objects made later."""


@dataclass
class Original:
    """An object that the constructor made, with what it held then."""

    path: str
    value: Any
    kind: Kind
    left_out: Collection[str] = ()

    def __post_init__(self) -> None:
        self.first_fields, self.first_contents = self.fields(), self.contents()
        if kinds.is_optimizer(self.value):
            self.first_contents = settings_of(self.value)

    def fields(self) -> dict[str, object]:
        if self.kind not in (Kind.OBJECT, Kind.CONTAINER):
            return {}
        return {k: x for k, x in kinds.fields_of(self.value).items() if k not in self.left_out}

    def contents(self) -> Any:
        """A copy of what the object holds outside its attributes, such as a list's items."""
        if self.kind is Kind.ARRAY:
            return arrays.copied(self.value)
        if self.kind is Kind.GENERATOR:
            return generators.state_of(self.value)
        if self.kind is Kind.CONTAINER:
            return kinds.items_of(self.value)
        if self.kind is Kind.OPAQUE and not isinstance(self.value, Iterator):
            with contextlib.suppress(Exception):  # With no bytes to compare, it is refused.
                return pickle.dumps(self.value)
        return None


class Changes:
    """One comparison, which starts at the owner. An object that it has dropped is not saved."""

    def __init__(
        self,
        originals: Mapping[str, Original],
        given: Callable[[], Mapping[str, object]],
        names: Names,
        device: Device,
    ) -> None:
        self.changed: Entries = {}
        self.constant: Entries = {}
        """The arrays and generators that are unchanged. A new owner might draw other values."""
        self.unsaved: dict[str, object] = {}
        """The objects that cannot be rebuilt, by the path of the attribute that holds each."""
        self.optimizers: dict[str, Optimizer] = {}
        self._originals, self._given = originals, given
        self._by_id = {id(x.value): x for x in originals.values()}
        self._describer = Describer(names, self._path_of, device)
        self._reached = [originals[""]]
        self._reached_paths = {""}
        for original in self._reached:  # The comparisons add to this list.
            self._compare_contents(original)
            self._compare_fields(original)
        if self._describer.table:
            self._note("", table=self._describer.table)

    @functools.cached_property
    def _others(self) -> dict[int, tuple[str, Original | None, object]]:
        """By id, the objects that are saved elsewhere or as part of an original's `state_dict`."""
        found: dict[int, tuple[str, Original | None, object]] = {}
        for original in (x for x in self._originals.values() if x.kind is Kind.STATEFUL):
            insides = with_torch_parts({original.path: original.value})
            found |= {id(x): (path, original, x) for path, x in insides}
        return found | {id(x): (path, None, x) for path, x in with_torch_parts(self._given())}

    def _path_of(self, value: object) -> str | None:
        """The path at which a new owner has this object too. Its original will be compared."""
        if original := self._by_id.get(id(value)):
            path: str | None = original.path
        else:
            path, original, _ = self._others.get(id(value), (None, None, None))
        if original and original.path not in self._reached_paths:
            self._reached_paths.add(original.path)
            self._reached.append(original)
        return path

    def _reach(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) in self._by_id:
                self._path_of(value)
            elif issubclass(type(value), tuple):
                self._reach(value)

    def _note(self, path: str, **entry: object) -> None:
        self.changed.setdefault(path, {}).update(entry)

    def _describe(self, path: str, key: str, value: object) -> None:
        size = len(self._describer.objects)
        try:
            self._note(path, **{key: self._describer.describe(value)})
        except Unsaveable as error:
            self.unsaved[path] = error.args[0]
        for made in filter(kinds.is_optimizer, self._describer.objects[size:]):
            self.optimizers[path] = made

    def _compare_fields(self, original: Original) -> None:
        first, now = original.first_fields, original.fields()
        for name, value in now.items():
            if name in first and _is_same(first[name], value):
                self._reach([value])
            elif kinds.kind_of(value) is not Kind.RESOURCE or self._path_of(value) is not None:
                self._describe(join(original.path, name), "assigned", value)
        for name in (name for name in first if name not in now):
            self._note(join(original.path, name), deleted=True)

    def _compare_contents(self, original: Original) -> None:
        path, value, kind = original.path, original.value, original.kind
        first, now = original.first_contents, original.contents()
        if kind in (Kind.ARRAY, Kind.GENERATOR):
            entries = self.constant if arrays.equal(first, now) else self.changed
            entries.setdefault(path, {})["values" if kind is Kind.ARRAY else "generator"] = now
        elif kind is Kind.STATEFUL:
            self._note(path, state_dict=value.state_dict())
            if kinds.is_optimizer(value):
                self._note(path, settings=first)
                self.optimizers[path] = value
        elif kind is Kind.CONTAINER:
            if len(first) == len(now) and all(map(_is_same, first, now)):
                self._reach(now)
            else:
                self._describe(path, "items", tuple(now))
        elif kind is Kind.FUNCTION:
            self._reach(kinds.bound_to(value))
        elif kind is Kind.OPAQUE and (now is None or now != first):
            self.unsaved[path] = value


def _is_same(first: object, now: object) -> bool:
    if first is now:
        return True
    return type(first) is type(now) and kinds.is_plain(first) and bool(first == now)

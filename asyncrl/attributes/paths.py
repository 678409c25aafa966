"""Gives a path, such as `parts['a'].b`, to each object that can be reached from the attributes of a
user's object, the owner. `Attributes` saves and loads state under these paths."""

import enum
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from asyncrl.attributes import kinds
from asyncrl.attributes.kinds import Kind


class Slot(NamedTuple):
    """An attribute of an object, or an item of a container."""

    holder: Any
    key: Any
    is_field: bool

    @property
    def value(self) -> Any:
        return kinds.fields_of(self.holder)[self.key] if self.is_field else self.holder[self.key]

    def assign(self, value: object) -> None:
        if self.is_field:
            kinds.set_field(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


class Paths:
    """One walk over an owner, whose own path is empty. An object keeps the first path found."""

    def __init__(self, owner: object, left_out: Collection[str], skipped: Collection[int]) -> None:
        """The walk skips the attributes `left_out`, and the objects whose ids are `skipped`."""
        self.objects: dict[str, tuple[object, Kind]] = {"": (owner, Kind.OBJECT)}
        """The objects whose identity matters, which leaves out values and tuples."""
        self.slots: dict[str, Slot] = {}
        self._seen = {id(owner), *skipped}
        self._walk_fields("", owner, left_out)

    def _walk(self, path: str, value: Any) -> None:
        if kinds.is_plain(value) or id(value) in self._seen:
            return
        if (kind := kinds.kind_of(value)) not in (Kind.VALUE, Kind.TUPLE):
            self._seen.add(id(value))
            self.objects[path] = value, kind
        if kind in (Kind.CONTAINER, Kind.TUPLE) and not isinstance(value, set | frozenset):
            pairs = value.items() if isinstance(value, dict) else enumerate(value)
            for number, (key, item) in enumerate(pairs):
                inner = f"{path}[{key!r}]" if _has_fixed_repr(key) else f"{path}[#{number}]"
                self.slots[inner] = Slot(value, key, is_field=False)
                self._walk(inner, item)
        if kind in (Kind.CONTAINER, Kind.OBJECT):
            self._walk_fields(path, value, ())
        elif kind is Kind.FUNCTION:
            # These are a method's self, or a partial's function and arguments.
            for number, item in enumerate(kinds.bound_to(value)):
                self._walk(f"{path}({number})", item)

    def _walk_fields(self, path: str, holder: object, left_out: Collection[str]) -> None:
        for name, value in kinds.fields_of(holder).items():
            if name not in left_out:
                self.slots[join(path, name)] = Slot(holder, name, is_field=True)
                self._walk(join(path, name), value)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def with_torch_parts(objects: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Each object with its path, and then the layers, weights and parameter groups inside them."""
    yield from objects.items()
    for path, value in objects.items():
        if issubclass(type(value), nn.Module):
            named = *value.named_modules(), *value.named_parameters(), *value.named_buffers()
            yield from ((f"{path}.{name}", x) for name, x in named if name)
        elif kinds.is_optimizer(value):
            yield from ((f"{path}.param_groups[{i}]", x) for i, x in enumerate(value.param_groups))


def _has_fixed_repr(key: object) -> bool:
    if isinstance(key, tuple):
        return all(map(_has_fixed_repr, key))
    return kinds.is_plain(key) or isinstance(key, enum.Enum)

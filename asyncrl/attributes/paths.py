"""A name for each object that can be reached from an owner's attributes, such as `parts['a'].b`."""

import enum
from collections.abc import Callable, Collection, Iterator, Mapping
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

    def assign(self, value: Any) -> None:
        if self.is_field:
            kinds.set_field(self.holder, self.key, value)
        else:
            self.holder[self.key] = value


class Paths:
    """The owner's own path is empty. An object that has several goes by the first."""

    def __init__(
        self, owner: object, left_out: Collection[str], is_given: Callable[[Any], bool]
    ) -> None:
        """It does not enter the attributes `left_out`, or an object that `is_given`."""
        self.objects: dict[str, tuple[Any, Kind]] = {"": (owner, Kind.OBJECT)}
        """Those whose identity matters, so neither values nor tuples."""
        self.slots: dict[str, Slot] = {}
        self._seen, self._is_given = {id(owner)}, is_given
        self._walk_fields("", owner, left_out)

    def _walk(self, path: str, value: Any) -> None:
        if kinds.is_plain(value) or id(value) in self._seen or self._is_given(value):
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
            for number, item in enumerate(kinds.bound_to(value)):
                self._walk(f"{path}({number})", item)

    def _walk_fields(self, path: str, holder: Any, left_out: Collection[str]) -> None:
        for name, value in kinds.fields_of(holder).items():
            if name not in left_out:
                self.slots[join(path, name)] = Slot(holder, name, is_field=True)
                self._walk(join(path, name), value)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def with_insides(objects: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each of them by its path, and then the layers, weights and groups that it holds."""
    yield from objects.items()
    for path, value in objects.items():
        if issubclass(type(value), nn.Module):
            named = *value.named_modules(), *value.named_parameters(), *value.named_buffers()
            yield from ((f"{path}.{name}", x) for name, x in named if name)
        elif kinds.is_optimizer(value):
            yield from ((f"{path}.param_groups[{i}]", x) for i, x in enumerate(value.param_groups))


def _has_fixed_repr(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_has_fixed_repr, key))
    return kinds.is_plain(key) or isinstance(key, enum.Enum)

"""The state of a user's object that has no `state_dict`: what it holds in its attributes.

What its constructor would make again is left out, so that a changed setting still takes effect.
"""

import copy
import sys
from collections import deque
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_PLAIN = bool, int, float, str, bytes, type(None)
_SEQUENCES = list, tuple, deque
_LOOKED_INTO = {"LRScheduler", "RunningMeanStd", SimpleNamespace.__name__}
"""Library classes that hold nothing but state."""


class _Slot(NamedTuple):
    holder: Any
    """A dict, a list, a tuple or a deque. An object's is its `__dict__`."""
    key: Any

    @property
    def value(self) -> Any:
        return self.holder[self.key]


class Attributes:
    """It finds modules, optimisers, schedulers, arrays and plain values, at any depth."""

    def __init__(self, owner: object, left_out: Collection[str], device: Any = "cpu") -> None:
        """`owner` must be as its constructor left it."""
        self._owner, self._left_out, self._device = owner, left_out, device
        self._pending: dict[str, Any] = {}
        found = {path: slot.value for path, slot in self._slots().items()}
        self._first = {path: _copied(x) for path, x in found.items() if _is_data(x)}
        self._first_objects = found.keys() - self._first.keys()
        self._first_settings = {k: settings_of(x) for k, x in found.items() if _is_optimizer(x)}

    def state_dict(self) -> dict[str, Any]:
        """`changed` is what the owner has learned. `constant` arrays may have been random."""
        found = {path: slot.value for path, slot in self._slots().items()}
        # A flag may say that an object has been made, and a new owner will not have that object.
        lazy = any(not (_is_data(x) or path in self._first_objects) for path, x in found.items())
        changed, constant = dict(self._pending), {}
        for path, value in found.items():
            if _is_optimizer(value):
                first = self._first_settings.setdefault(path, settings_of(value))
                changed[path] = {"state_dict": value.state_dict(), "settings": first}
            elif _has_state(value):
                changed[path] = {"state_dict": value.state_dict()}
            elif not _is_data(value) or (lazy and type(value) is bool):
                continue
            elif path not in self._first or not _equal(self._first[path], _copied(value)):
                changed[path] = {"data": _copied(value)}
            elif _has_arrays(value):
                constant[path] = {"data": self._first[path]}
        return {"changed": changed, "constant": constant}

    def load(self, entries: dict[str, Any], same_shapes: bool = False) -> None:
        """With `same_shapes`, an array of another shape is left as it is."""
        self._pending, slots, device = {}, self._slots(), self._device
        for path, entry in entries.items():
            slot = slots.get(path)
            if "state_dict" in entry and not (slot and _has_state(slot.value)):
                self._pending[path] = entry
            elif slot and "settings" in entry:
                first = self._first_settings.setdefault(path, settings_of(slot.value))
                load_optimizer(slot.value, entry["state_dict"], entry["settings"], first)
            elif slot and "state_dict" in entry:
                slot.value.load_state_dict(entry["state_dict"])
            elif slot:
                if not (same_shapes and _differ_in_shape(slot.value, entry["data"])):
                    _assign(slot, entry["data"], device)
            elif path.isidentifier():
                vars(self._owner)[path] = _copied(entry["data"], device)
            else:
                self._pending[path] = entry

    def load_pending(self) -> None:
        """Into objects that the owner has made since `load`."""
        if self._pending:
            self.load(self._pending)

    def _slots(self) -> dict[str, _Slot]:
        own, seen = vars(self._owner), {id(self._owner)}
        names = [name for name in own if name not in self._left_out]
        package = type(self._owner).__module__.partition(".")[0]
        return dict(x for name in names for x in _walk(name, _Slot(own, name), seen, package))


def settings_of(optimizer: Any) -> list[dict[str, Any]]:
    """Those of each group of parameters, before any scheduler has changed the rate."""
    return [
        {key: x for key, x in group.items() if isinstance(x, (*_PLAIN, tuple))}
        | {"lr": float(group.get("initial_lr", group["lr"]))}
        for group in optimizer.param_groups
    ]


def load_optimizer(optimizer: Any, state: Any, before: list[Any] | None, now: list[Any]) -> None:
    """A setting that was `before` and is `now` takes effect. A scheduled rate moves with it."""
    optimizer.load_state_dict(state)
    for group, old, new in zip(optimizer.param_groups, before or now, now, strict=True):
        share = group["lr"] / old["lr"] if before and old["lr"] else 1.0
        group.update({key: x for key, x in new.items() if old.get(key, x) != x})
        if not before or old["lr"] != new["lr"]:
            group["lr"] = new["lr"] * share


def _walk(path: str, slot: _Slot, seen: set[int], package: str) -> Iterator[tuple[str, _Slot]]:
    value = slot.value
    if _is_data(value) and not isinstance(slot.holder, tuple):
        yield path, slot
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, (dict, *_SEQUENCES)):
            for key in value if isinstance(value, dict) else range(len(value)):
                yield from _walk(f"{path}[{key!r}]", _Slot(value, key), seen, package)
        elif _is_looked_into(value, package):
            for key in vars(value):
                yield from _walk(f"{path}.{key}", _Slot(vars(value), key), seen, package)
        elif isinstance(value, Tensor) or not _is_data(value):
            yield path, slot


def _is_looked_into(value: object, package: str) -> bool:
    """An object of the user's own is. One of a library may hold a file or a connection."""
    cls, home = type(value), type(value).__module__.partition(".")[0]
    if isinstance(value, type) or not hasattr(value, "__dict__"):
        return False
    if _LOOKED_INTO & {base.__name__ for base in cls.__mro__}:
        return True
    if _has_state(value) or home == "asyncrl" or home in sys.stdlib_module_names:
        return False
    return home == package or is_users(cls)


def is_users(cls: type) -> bool:
    """Whether it is not from an installed package."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


def _has_state(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _is_optimizer(value: object) -> bool:
    return _has_state(value) and hasattr(value, "param_groups")


def _is_data(value: Any) -> bool:
    """Whether a checkpoint gives it back as it is. Parameters must keep their identity."""
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        return all(_is_data(key) and _is_part(x) for key, x in value.items())
    if type(value) in (*_SEQUENCES, set):
        return all(map(_is_part, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OV"
    return type(value) in _PLAIN or isinstance(value, Tensor)


def _is_part(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_leaf and value.requires_grad)
    exact = type(value) is dict or not isinstance(value, dict | deque)
    return exact and _is_data(value)


def _has_arrays(value: Any) -> bool:
    if isinstance(value, (dict, *_SEQUENCES)):
        return any(map(_has_arrays, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor | np.ndarray)


def _copied(data: Any, device: Any = "cpu") -> Any:
    if isinstance(data, dict):
        return {key: _copied(x, device) for key, x in data.items()}
    if isinstance(data, _SEQUENCES):
        return (tuple if type(data) is tuple else list)(_copied(x, device) for x in data)
    return data.detach().to(device, copy=True) if isinstance(data, Tensor) else copy.copy(data)


def _equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_equal(x, second[k]) for k, x in first.items())
    if isinstance(first, _SEQUENCES):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second


def _differ_in_shape(value: Any, data: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.shape != np.shape(data)


def _assign(slot: _Slot, data: Any, device: Any) -> None:
    """In place where an optimiser may hold it, or where its type does not travel."""
    value = slot.value
    data = _copied(data, value.device if isinstance(value, Tensor) else device)
    if (
        isinstance(value, Tensor)
        and isinstance(data, Tensor)
        and value.requires_grad
        and value.is_leaf
    ):
        value.data.copy_(data)
    elif isinstance(value, dict) and isinstance(data, dict):
        value.clear()
        for key, x in data.items():
            value[key] = x
    elif isinstance(value, deque) and isinstance(data, list):
        value.clear()
        value.extend(data)
    elif not isinstance(slot.holder, tuple):
        slot.holder[slot.key] = data

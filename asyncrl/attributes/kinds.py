"""Sorts the objects in a user's attributes into kinds, which decide how a checkpoint saves each.
The rest of this package also reads and writes attributes and items through this file."""

import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import io
import pathlib
import random
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.attributes import generators

PLAIN = bool, int, float, str, bytes, type(None)
CONTAINERS = OrderedDict, dict, list, deque, set
EMPTY_BASES = types.SimpleNamespace, object
REDUCIBLE = (
    *(range, slice, decimal.Decimal, fractions.Fraction, type(pathlib.Path())),
    *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(torch.Size, torch.device),
)
"""The classes whose `__reduce__` gives the class and plain arguments that rebuild a value."""

_VALUES = enum.Enum, type, types.ModuleType, complex, np.dtype, torch.dtype, *REDUCIBLE
_CONNECTIONS = {"socket", "subprocess", "sqlite3", "_csv", "zmq", "Thread", "BaseProcess"}
_SERVICES = {"_thread", "threading", "multiprocessing", "concurrent", "asyncio", "logging"}
_ENVS = {"Env", "VectorEnv", "AECEnv", "ParallelEnv"}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Kind(enum.Enum):
    PLAIN = "A number, text, bytes or None, which a checkpoint holds as it is."
    VALUE = "Something else that never changes, such as a path, a class or a member of an Enum."
    TUPLE = "A tuple, a NamedTuple or a frozenset."
    ARRAY = "An array or a tensor."
    GENERATOR = "A random generator."
    STATEFUL = "An object with `state_dict` and `load_state_dict`."
    CONTAINER = "A dict, a list, a deque or a set."
    OBJECT = "An object whose whole state is in its attributes."
    FUNCTION = "A callable with no state. It may be bound to objects that have state."
    RESOURCE = "A file, a lock, an env or the like, which each process makes for itself."
    OPAQUE = "An object whose state cannot be read, such as that of a class written in C."


class View:
    """Presents some attributes of `holder`, a class or a layer, as an object that can be saved."""

    def __init__(self, holder: object) -> None:
        self.holder = holder

    def fields(self) -> dict[str, object]:
        raise NotImplementedError

    def assign(self, name: str, value: object) -> None:
        setattr(self.holder, name, value)


def kind_of(value: Any) -> Kind:
    cls = type(value)
    if is_plain(value):
        return Kind.PLAIN
    if issubclass(cls, View):
        return Kind.OBJECT
    if issubclass(cls, _VALUES):
        return Kind.VALUE
    if issubclass(cls, Tensor) or (issubclass(cls, np.ndarray) and value.dtype.kind not in "OVT"):
        return Kind.ARRAY
    if issubclass(cls, tuple | frozenset):
        return Kind.TUPLE
    if _is_resource(cls):
        return Kind.RESOURCE
    if issubclass(cls, generators.TYPES):
        return Kind.GENERATOR
    # A scheduler's own state would bring back the rate that the run began with.
    if has_state(value) and "LRScheduler" not in _names_of(cls):
        return Kind.STATEFUL
    if issubclass(cls, CONTAINERS):
        return Kind.CONTAINER
    if issubclass(cls, (functools.partial, *weakref.ProxyTypes)):
        return Kind.FUNCTION
    if is_pure_python(cls):
        return Kind.RESOURCE if _holds_connection(value, set()) else Kind.OBJECT
    return Kind.FUNCTION if callable(value) else Kind.OPAQUE


def is_plain(value: Any) -> bool:
    cls = type(value)
    return cls in PLAIN or (issubclass(cls, np.generic) and value.dtype.kind not in "OV")


def has_state(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_optimizer(value: object) -> bool:
    return has_state(value) and hasattr(value, "param_groups")


def home_of(named: object) -> str:
    """The top-level package of a class or a function."""
    return (getattr(named, "__module__", None) or "builtins").partition(".")[0]


def is_users(named: object) -> bool:
    """Whether a class or a function is from neither an installed package, Python nor asyncrl."""
    if home_of(named) == "asyncrl" or home_of(named) in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(named.__module__), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


def is_pure_python(cls: type, but: tuple[type, ...] = EMPTY_BASES) -> bool:
    """Whether no base outside `but` is written in C, where it could keep hidden state."""
    return all(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in cls.__mro__
        if base not in (object, *but) and home_of(base) != "typing"
    )


def fields_of(value: Any) -> dict[str, object]:
    """The attributes of `value`, from its `__dict__` and its slots."""
    if issubclass(type(value), View):
        return value.fields()
    fields = dict(vars(value)) if type(value).__dictoffset__ else {}
    for cls in (cls for cls in type(value).__mro__ if "__slots__" in vars(cls)):
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    fields[name] = slot.__get__(value)
    return fields


def set_field(owner: Any, name: str, value: object) -> None:
    """Set an attribute without running the owner's code. A frozen dataclass accepts this too."""
    slot = getattr(type(owner), name, None)
    if issubclass(type(owner), View):
        owner.assign(name, value)
    elif isinstance(slot, types.MemberDescriptorType):
        slot.__set__(owner, value)
    else:
        vars(owner)[name] = value


def delete_field(owner: Any, name: str) -> None:
    if name not in fields_of(owner):
        return
    if issubclass(type(owner), View):
        delattr(owner.holder, name)
    else:
        object.__delattr__(owner, name)


def items_of(container: Iterable[object]) -> list[object]:
    """The items as one list. For a dict, keys and values alternate."""
    if isinstance(container, dict):
        return [x for pair in _base_of(container).items(container) for x in pair]
    return list(container)


def fill(container: Any, items: list[object]) -> None:
    """Replace the container's contents with a list that `items_of` gave."""
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def bound_to(function: Any) -> list[object]:
    """The objects that a method or a `functools.partial` passes on by itself."""
    if issubclass(type(function), functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    return [function.__self__] if is_method(function) else []


def is_method(function: object) -> bool:
    bound = type(function) in (types.MethodType, types.BuiltinMethodType)
    return bound and not isinstance(getattr(function, "__self__", None), types.ModuleType | None)


def _base_of(container: object) -> Any:
    return next(base for base in CONTAINERS if isinstance(container, base))


def _names_of(cls: type) -> set[str]:
    """The names of the class and its bases, and of the packages that define them."""
    return {name for base in cls.__mro__ for name in (base.__name__, home_of(base))}


def _is_connection(cls: type) -> bool:
    is_file = issubclass(cls, io.IOBase) and not issubclass(cls, io.BytesIO | io.StringIO)
    return is_file or bool(_names_of(cls) & _CONNECTIONS)


def _is_resource(cls: type) -> bool:
    if cls is random.SystemRandom or cls.__module__.startswith("asyncrl.rpc."):
        return True
    return _is_connection(cls) or bool(_names_of(cls) & (_SERVICES | _ENVS))


def _holds_connection(value: object, seen: set[int]) -> bool:
    """Whether `value` is a library's object, such as a writer, around a file, socket or thread."""
    if is_plain(value) or id(value) in seen:
        return False
    seen.add(id(value))
    return _is_connection(type(value)) or any(_holds_connection(x, seen) for x in _inside(value))


def _inside(value: Any) -> Iterator[object]:
    cls = type(value)
    if issubclass(cls, (*CONTAINERS, tuple)):
        yield from items_of(value)
    elif is_pure_python(cls) and not (is_users(cls) or has_state(value) or _is_resource(cls)):
        yield from fields_of(value).values()

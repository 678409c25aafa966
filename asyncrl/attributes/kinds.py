"""The kinds of object that an attribute can hold, and what each kind holds in its turn."""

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
from collections.abc import Iterator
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
"""Values whose `__reduce__` gives their class and plain arguments for it."""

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
    STATEFUL = "It has `state_dict` and `load_state_dict`."
    CONTAINER = "A dict, a list, a deque or a set."
    OBJECT = "All of its state is in its attributes."
    FUNCTION = "It has no state, but may be bound to objects that have."
    RESOURCE = "A file, a lock, an env or the like, which each process makes for itself."
    OPAQUE = "Its state is out of reach."


class View:
    """Some attributes of a `holder` that is not itself saved by them, as an object of their own."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def fields(self) -> dict[str, Any]:
        raise NotImplementedError

    def assign(self, name: str, value: Any) -> None:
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


def home_of(named: Any) -> str:
    """The top-level package of a class or a function."""
    return (getattr(named, "__module__", None) or "builtins").partition(".")[0]


def is_users(named: Any) -> bool:
    """Whether a class or a function is from neither an installed package, Python nor asyncrl."""
    if home_of(named) == "asyncrl" or home_of(named) in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(named.__module__), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


def is_pure_python(cls: type, but: tuple[type, ...] = EMPTY_BASES) -> bool:
    """Whether no other base of the class is written in C, where it could keep state of its own."""
    return all(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in cls.__mro__
        if base not in (object, *but) and home_of(base) != "typing"
    )


def fields_of(value: Any) -> dict[str, Any]:
    """Its attributes, in `__dict__` and in slots."""
    if issubclass(type(value), View):
        return value.fields()
    fields = dict(vars(value)) if type(value).__dictoffset__ else {}
    for cls in (cls for cls in type(value).__mro__ if "__slots__" in vars(cls)):
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # The slot is empty.
                    fields[name] = slot.__get__(value)
    return fields


def set_field(owner: Any, name: str, value: Any) -> None:
    """This runs none of the owner's code, and works for a frozen dataclass too."""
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


def items_of(container: Any) -> list[Any]:
    """A dict's are its keys and its values in turn."""
    if isinstance(container, dict):
        return [x for pair in _base_of(container).items(container) for x in pair]
    return list(container)


def fill(container: Any, items: list[Any]) -> None:
    """Replace its contents with what `items_of` gave."""
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, items)


def bound_to(function: Any) -> list[Any]:
    """The objects that a method or a `functools.partial` passes on by itself."""
    if issubclass(type(function), functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    return [function.__self__] if is_method(function) else []


def is_method(function: Any) -> bool:
    if type(function) not in (types.MethodType, types.BuiltinMethodType):
        return False
    return not isinstance(function.__self__, types.ModuleType | None)


def _base_of(container: Any) -> Any:
    return next(base for base in CONTAINERS if isinstance(container, base))


def _names_of(cls: type) -> set[str]:
    """Those of its bases, and of their packages."""
    return {name for base in cls.__mro__ for name in (base.__name__, home_of(base))}


def _is_connection(cls: type) -> bool:
    is_file = issubclass(cls, io.IOBase) and not issubclass(cls, io.BytesIO | io.StringIO)
    return is_file or bool(_names_of(cls) & _CONNECTIONS)


def _is_resource(cls: type) -> bool:
    if cls is random.SystemRandom or cls.__module__.startswith("asyncrl.rpc."):
        return True
    return _is_connection(cls) or bool(_names_of(cls) & (_SERVICES | _ENVS))


def _holds_connection(value: Any, seen: set[int]) -> bool:
    """Whether it is a library's object around a file, a socket or a thread, as a writer is."""
    if is_plain(value) or id(value) in seen:
        return False
    seen.add(id(value))
    return _is_connection(type(value)) or any(_holds_connection(x, seen) for x in _inside(value))


def _inside(value: Any) -> Iterator[Any]:
    cls = type(value)
    if issubclass(cls, (*CONTAINERS, tuple)):
        yield from items_of(value)
    elif is_pure_python(cls) and not (is_users(cls) or has_state(value) or _is_resource(cls)):
        yield from fields_of(value).values()

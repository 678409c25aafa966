"""Declares settings as dataclass fields with help and a range (`setting`), builds such dataclasses
from a config's plain values with checks (`build`), and turns them back (`plain`)."""

import dataclasses
import math
import os
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np

from asyncrl.errors import ConfigError, suggest
from asyncrl.naming import check_arguments, locate, name_of

T = TypeVar("T")

Importable = Callable[..., Any]
"""The type of a setting that is written as an import path and holds the class or function."""

_LIMITS = {"ge": "at least", "gt": "more than", "le": "at most"}


class Target(NamedTuple):
    """A class and its keyword arguments, written as `_target_` and the keys beside it."""

    cls: Any
    kwargs: dict[str, Any]

    @classmethod
    def parse(cls, values: object, key: str, positional: int = 0) -> "Target":
        kwargs = dict(values) if isinstance(values, Mapping) else {"_target_": values}
        if kwargs.get("_target_") is None:
            raise ConfigError(f"{key} names no class. Add +{key}._target_=my_module.MyClass.")
        target = locate(kwargs.pop("_target_"), f"{key}._target_")
        check_arguments(target, kwargs, key, positional)
        return cls(target, kwargs)


def setting(
    default: T,
    help: str,
    *,
    ge: float | None = None,
    gt: float | None = None,
    le: float | None = None,
) -> T:
    """A config field with its line of help and, for numbers, its range."""
    limits = {name: x for name, x in {"ge": ge, "gt": gt, "le": le}.items() if x is not None}
    metadata = {"help": help, "limits": limits}
    if isinstance(default, list | dict):
        return typing.cast(T, dataclasses.field(default_factory=default.copy, metadata=metadata))
    return dataclasses.field(default=default, metadata=metadata)


def build(cls: type[T], values: object, path: str = "") -> T:
    """Make the dataclass `cls` from plain values. `path` is its key, for messages."""
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    if not isinstance(values, Mapping):
        raise ConfigError(
            f"{path} is a group of settings, but got {values!r}. "
            f"Set one of its keys, as in {path}.{next(iter(fields))}=..."
        )
    hints = typing.get_type_hints(cls)
    prefix = f"{path}." if path else ""
    checked = {}
    for name, value in values.items():
        if name not in fields:
            raise UnknownKey(f"{prefix}{name}", value, list(keys(cls, prefix)))
        if dataclasses.is_dataclass(hints[name]):
            checked[name] = build(hints[name], value, prefix + name)
        else:
            limits = fields[name].metadata.get("limits", {})
            checked[name] = _convert(prefix + name, value, hints[name], limits)
    return cls(**checked)


def declared_fields(cls: type) -> set[str]:
    """The fields that the dataclass itself declares, and does not merely inherit."""
    bases = [base for base in cls.__mro__[1:] if dataclasses.is_dataclass(base)]
    inherited = {id(field) for base in bases for field in dataclasses.fields(base)}
    return {field.name for field in dataclasses.fields(cls) if id(field) not in inherited}


def without_empty_groups(cls: object, values: Mapping[str, object]) -> dict[str, Any]:
    """Leave out each group with nothing under it, which YAML reads as null."""
    hints, kept = typing.get_type_hints(cls), dict(values)
    for name, value in values.items():
        nested = dataclasses.is_dataclass(hint := hints.get(name))
        if value is None and (nested or typing.get_origin(hint) is dict):
            del kept[name]
        elif nested and isinstance(value, Mapping):
            kept[name] = without_empty_groups(hint, value)
    return kept


def plain(value: object, key: str = "") -> Any:
    """Settings as the values of a YAML file: the reverse of `build`."""
    if isinstance(value, Target):
        value = {"_target_": value.cls, **value.kwargs}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {name: plain(x, f"{key}.{name}".lstrip(".")) for name, x in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(x, key) for x in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value):
        return name_of(value)
    if key == "env":
        raise ConfigError(
            f"env is one {type(value).__name__}, but a run makes many. Pass its class, its id or "
            "a function that makes one."
        )
    raise ConfigError(
        f"{key} is a {type(value).__name__}, which config.yaml cannot hold. Pass numbers, text, "
        "lists, dicts, classes or functions, and build anything else inside your own class."
    )


def keys(cls: type, prefix: str = "") -> Iterator[str]:
    """The dotted key of every setting in a dataclass."""
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from keys(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


_ELSEWHERE = {
    "total_timesteps": "stop.steps",
    "learning_rate": "algo.lr",
    "n_steps": "algo.rollout",
    "n_epochs": "algo.epochs",
    "n_envs": "actors.loops",
    "net_arch": "model.hidden",
    "buffer_size": "replay.capacity",
}
"""What Stable-Baselines3 calls some settings."""


class UnknownKey(ConfigError):
    """A key that the schema lacks. A caller that knows more of the schema can suggest better."""

    def __init__(self, key: str, value: object, known: list[str]) -> None:
        while isinstance(value, Mapping) and value:
            child, value = next(iter(value.items()))
            key = f"{key}.{child}"
        self.key = key
        same_name = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
        group = [k for k in known if k.partition(".")[0] == key.partition(".")[0]]
        if not same_name and (ours := _ELSEWHERE.get(key.rpartition(".")[2])) in known:
            same_name = [ours]
        hint = f"Did you mean {' or '.join(same_name)}?" if same_name else None
        message = f"Unknown key {key}. {hint or suggest(key, group or known)}"
        if key.count(".") == 1 and key.startswith("env."):
            message += f" For an argument of the env, write env.kwargs.{key[4:]}."
        super().__init__(message)


def _convert(key: str, value: object, hint: object, limits: Mapping[str, float]) -> object:
    if Importable in (hint, *_alternatives(hint)):
        return None if value is None else locate(value, key)
    if typing.get_origin(hint) is Literal and value not in typing.get_args(hint):
        choices = map(str, typing.get_args(hint))
        raise ConfigError(f"{key}={value} is not a valid choice. {suggest(value, choices)}")
    if str in (hint, *_alternatives(hint)) and isinstance(value, int | float):
        value = str(value)  # run.name=7
    is_switch = bool in _alternatives(hint) and Literal["auto"] in _alternatives(hint)
    if is_switch and value == "auto":
        return value
    try:
        value = msgspec.convert(value, bool if is_switch else hint, strict=False)
    except msgspec.ValidationError:
        wanted = "auto, true or false" if is_switch else _describe(hint)
        raise ConfigError(f"{key}={value!r} is not {wanted}.") from None
    for number in value if isinstance(value, list) else [value]:
        if isinstance(number, int | float) and not (
            math.isfinite(number)
            and limits.get("ge", -math.inf) <= number <= limits.get("le", math.inf)
            and number > limits.get("gt", -math.inf)
        ):
            bounds = " and ".join(f"{_LIMITS[name]} {limit}" for name, limit in limits.items())
            raise ConfigError(f"{key}={value} is out of range: it must be {bounds or 'finite'}.")
    return value


def _alternatives(hint: object) -> tuple[object, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else ()


def _describe(hint: object) -> str:
    if _alternatives(hint):
        return " or ".join(map(_describe, _alternatives(hint)))
    words: dict[object, str] = {
        int: "a whole number",
        float: "a number",
        bool: "true or false",
        str: "text",
        type(None): "null",
        list[Any]: "a list, such as [a,b]",
        list[str]: "a list, such as [a,b]",
        dict[str, Any]: "a group of keys",
        list[int]: "a list of whole numbers, such as [64,64]",
    }
    return words.get(hint, f"a {hint}")

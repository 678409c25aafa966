"""Copies what an env returns into the form that its spaces declare, or raises a `Breach` that says
how it does not fit. Actors read every observation, reward and flag through this file."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from math import hypot, isfinite
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from numpy import ndarray  # Read at every step, and numpy's attributes are slow to look up.

from asyncrl.data import Nest, leaves, map_nest
from asyncrl.spaces import SomeKeys, in_use, unstack

Reader = Callable[[Nest], Nest]
Info = dict[str, object]
StepResult = tuple[Nest, float, bool, bool, Info]
"""The `obs`, `reward`, `terminated`, `truncated` and `info` that a Gymnasium env's step gives."""

# Up to this size, a norm of Python floats finds a NaN sooner than numpy does.
_SHORT = 64


class Breach(Exception):
    """A value breaks the contract. The caller that knows the env and the step reports them."""

    row = 0
    """The row of a vector env that broke it, where that is known."""


def reader(space: Space[Nest], field: str, leading: tuple[int, ...] = ()) -> Reader:
    """A function that gives a checked copy of a value of `space`, with any `leading` axes.

    `field` names the value in errors. A Box's bounds are not checked, as many envs get them wrong.
    """
    if isinstance(space, Dict):
        readers = {key: reader(s, f"{field}[{key!r}]", leading) for key, s in space.spaces.items()}

        def read_some(value: Nest) -> Nest:
            """A single env's other keys are passed on as they are."""
            checked = read_dict(in_use(space, value))
            return checked if leading else {**value, **checked}

        def read_dict(value: Nest) -> Nest:
            if not isinstance(value, Mapping) or value.keys() != readers.keys():
                found = f"keys {list(value)}" if isinstance(value, Mapping) else _kind(value)
                raise Breach(f"{field} has {found}, but its space has keys {list(readers)}")
            return {key: read(value[key]) for key, read in readers.items()}

        return read_some if isinstance(space, SomeKeys) else read_dict
    if isinstance(space, Tuple):
        parts = [reader(s, f"{field}[{i}]", leading) for i, s in enumerate(space.spaces)]

        def read_tuple(value: Nest) -> Nest:
            if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(parts):
                raise Breach(f"{field} is {value!r}, but its space is a Tuple of {len(parts)}")
            return tuple(read(x) for read, x in zip(parts, value, strict=True))

        return read_tuple
    if isinstance(space, Text):
        return lambda value: read_text("" if value is None else value, field)
    return _array_reader(space, field, leading)


def read_text(value: object, field: str) -> Any:
    """Text, or a copy of a list of chat messages. Arrays, as tables give them, become lists."""
    value = _without_arrays(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, list) and all(
        isinstance(x, dict) and {"role", "content"} <= x.keys() for x in value
    ):
        return value
    raise Breach(
        f"{field} is {value!r:.80}, but must be text, or a list of messages with role and content"
    )


def _without_arrays(value: object) -> object:
    if isinstance(value, ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _without_arrays(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_without_arrays(x) for x in value]
    return copy.deepcopy(value)


def read_action(space: Space[Nest], action: Nest, leading: tuple[int, ...] = ()) -> Nest:
    """A checked copy of the action that a Loop chose, or None if it is not in the space."""
    try:
        checked = reader(space, "action", leading)(action)
    except Breach:
        return None
    rows = unstack(space, checked) if leading else [checked]
    return checked if all(map(space.contains, rows)) else None


def check_castable(buffer: Nest, obs: Nest, method: str) -> None:
    """Refuse a Loop's observation that arrays of whole numbers would round or wrap."""
    for path, (array, leaf) in leaves(map_nest(lambda *pair: list(pair), buffer, obs), "obs"):
        dtype = np.dtype(int) if type(leaf) is int else getattr(leaf, "dtype", None)
        if array.dtype.kind != "f" and dtype != array.dtype:
            try:
                _cast(leaf, array.dtype, path)
            except Breach as breach:
                raise ValueError(
                    f"In what {method} got, {breach}. To change the dtype, wrap the env and "
                    "declare its new observation_space."
                ) from None


def read_step(result: Any) -> tuple[Nest, Any, bool, bool, Any]:
    """A step's five values. A flag may be any single 0 or 1, but no other number."""
    with contextlib.suppress(TypeError, ValueError):
        obs, reward, *flags, info = result
        terminated, truncated = (np.asarray(flag).item() for flag in flags)
        if {terminated, truncated} <= {0, 1}:
            return obs, reward, bool(terminated), bool(truncated), info
    raise Breach(
        "step must return (obs, reward, terminated, truncated, info), with two bools. "
        "For the old interface, set env.backend=gym"
    )


def read_reward(reward: object) -> float:
    try:
        number = float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise Breach(f"reward is {reward!r}, but must be one number") from None
    if not isfinite(number):
        raise Breach(f"reward is {number}, but must be finite")
    return number


def _array_reader(space: Any, field: str, leading: tuple[int, ...]) -> Reader:
    # By name, for numpy's own instance of the dtype: an unpickled one is equal but not the same.
    shape, dtype = (*leading, *space.shape), np.dtype(space.dtype.name)
    floats = dtype.kind == "f"
    limits = _limits(space)
    as_int = isinstance(space, Discrete) and not leading

    def read(value: Nest) -> Nest:
        if type(value) is np.ndarray and value.dtype == dtype:
            array = value.copy()
        else:
            array = _cast(value, dtype, field)
        if array.shape != shape:
            raise Breach(f"{field} has shape {array.shape}, but its space has shape {shape}")
        if floats:
            if not np.isfinite(array).all():
                at = np.argwhere(~np.isfinite(array))[0].tolist()
                odd = array[tuple(at)]
                breach = Breach(f"{field}{at[len(leading) :] or ''} is {odd}, but must be finite")
                breach.row = at[0] if leading else 0
                raise breach
        elif limits and ((array < limits[0]) | (array > limits[1])).any():
            raise Breach(f"{field} is {array}, which is outside its space, {space}")
        return int(array) if as_int else array

    def read_short(value: Nest) -> Nest:
        usual = type(value) is ndarray and value.dtype is dtype and value.shape == shape
        return value.copy() if usual and isfinite(hypot(*value.tolist())) else read(value)

    return read_short if floats and len(shape) == 1 and shape[0] <= _SHORT else read


def _limits(space: Space[Nest]) -> tuple[Nest, Nest] | None:
    if isinstance(space, Discrete):
        return space.start, space.start + (space.n - 1)
    if isinstance(space, MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    return (0, 1) if isinstance(space, MultiBinary) else None


def _cast(value: object, dtype: np.dtype, field: str) -> np.ndarray:
    try:
        source = np.asarray(value)
    except ValueError:
        source = np.asarray(None)
    if source.dtype.kind not in "biuf":
        raise Breach(f"{field} has {_kind(value)}, but its space holds {dtype} numbers")
    with np.errstate(invalid="ignore", over="ignore"):
        array = source.astype(dtype)
    if dtype.kind != "f" and (array != source).any():
        odd = source[array != source].flat[0]
        raise Breach(f"{field} holds {odd}, which its space's dtype, {dtype}, cannot")
    return array


def _kind(value: object) -> str:
    return f"type {type(value).__name__}"

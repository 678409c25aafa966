"""Checks that an env's spaces can be trained on, and converts them to nests and plain values."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from asyncrl.data import Nest, leaves, length, map_nest, take
from asyncrl.errors import ConfigError

LeafSpace = Box | Discrete | MultiDiscrete | MultiBinary

MOST_CHOICES = 1_000_000
"""The most choices in a discrete space, since each is one input or output of the network."""

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
"""The keys of a goal env's observation."""

STATE, OWN = "state", "observation"
"""The keys of `env.state()` and of an agent's own observation, when a critic sees the first."""


class Spaces(NamedTuple):
    observation: Space[Nest]
    action: Space[Nest]

    def check(self, env: str) -> None:
        """Refuse by name whatever cannot be trained on."""
        for field, space in zip(self._fields, self, strict=True):
            for path, leaf in leaves(as_nest(space), f"{field}_space"):
                if problem := _problem(leaf):
                    hint = _leave_out(space) if field == "observation" else ""
                    raise ConfigError(f"{env} has {path} = {leaf}, {problem}.{hint}")

    def to_plain(self) -> dict[str, Nest]:
        """Arrays and plain values, for a checkpoint."""
        return {
            field: map_nest(_leaf_to_plain, as_nest(space))
            for field, space in zip(self._fields, self, strict=True)
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Nest]) -> "Spaces":
        return cls(*(_from_plain(plain[field]) for field in cls._fields))


TEXT = Spaces(Text(1), Text(1))
"""The spaces of any env whose actions are text. A model ignores the env's own limits on text."""


class SomeKeys(Dict):
    """The keys of a Dict observation that a run uses. An observation may have others."""

    def __init__(self, space: Dict, keys: Collection[str]) -> None:
        super().__init__([(key, x) for key, x in space.spaces.items() if key in keys])


def in_use(space: Space[Nest], obs: Nest) -> Nest:
    """An observation without the keys that its run leaves out."""
    if isinstance(space, SomeKeys) and isinstance(obs, Mapping):
        return {key: obs[key] for key in space.spaces if key in obs}
    return obs


def as_nest(space: Space[Nest]) -> Nest:
    """`Dict` and `Tuple` spaces as dicts and tuples of the spaces within."""
    if isinstance(space, Dict) and space.spaces:
        return {key: as_nest(child) for key, child in space.spaces.items()}
    if isinstance(space, Tuple) and space.spaces:
        return tuple(map(as_nest, space.spaces))
    return space


def map_space(function: Callable[[Any], object], space: Space[Nest]) -> Nest:
    return map_nest(function, as_nest(space))


def blank(space: Space[Nest], *leading: int) -> Nest:
    """Arrays of `[*leading, ...]` that hold zeros, or a discrete space's first choice."""

    def array(leaf: Any) -> np.ndarray:
        result = np.zeros((*leading, *leaf.shape), leaf.dtype)
        if np.any(getattr(leaf, "start", 0)):
            result += leaf.start
        return result

    return map_space(array, space)


def unstack(space: Space[Nest], rows: Nest) -> list[Nest]:
    """A value of `space` for each row: an int for Discrete, and an array even if it has no axes."""
    if isinstance(space, Discrete):
        return rows.tolist()
    if isinstance(rows, np.ndarray):
        return list(rows) if space.shape else [rows[i, ...] for i in range(len(rows))]
    columns = map_nest(unstack, as_nest(space), rows)
    return [take(columns, i) for i in range(length(rows))]


def choices(space: Discrete | MultiDiscrete) -> np.ndarray:
    """The number of choices of each element, flattened."""
    return np.ravel(space.n if isinstance(space, Discrete) else space.nvec).astype(np.int64)


def _leave_out(space: Space[Nest]) -> str:
    parts = space.spaces.items() if isinstance(space, Dict) else ()
    usable = [str(key) for key, x in parts if not any(_problem(y) for _, y in leaves(as_nest(x)))]
    return f" To leave it out: model.actor_keys=[{','.join(usable)}]" if usable else ""


def _problem(space: LeafSpace) -> str | None:
    if isinstance(space, Dict | Tuple):
        return "which is empty. Remove it"
    if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return (
            f"and {type(space).__name__} spaces are not supported. Wrap the env so that it uses "
            "Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple"
        )
    if 0 in space.shape:  # type: ignore[operator]
        return "which is empty. Remove it"
    if np.dtype(space.dtype).itemsize > 8:
        return "whose dtype torch lacks. Use float32 or float64"
    if isinstance(space, Discrete | MultiDiscrete) and sum(choices(space).tolist()) > MOST_CHOICES:
        return f"which has more than {MOST_CHOICES:,} choices. Use a Box or a smaller MultiDiscrete"
    return None


_ARGUMENTS = {
    Box: ["low", "high"],
    Discrete: ["n", "start"],
    MultiDiscrete: ["nvec", "start"],
    MultiBinary: ["n"],
    Text: ["max_length"],
}


def _leaf_to_plain(space: LeafSpace) -> list[Nest]:
    kind = next(kind for kind in _ARGUMENTS if isinstance(space, kind))
    arguments = {name: getattr(space, name) for name in _ARGUMENTS[kind]}
    return [kind.__name__, str(space.dtype), arguments]


def _from_plain(plain: Nest) -> Space[Nest]:
    if isinstance(plain, dict):
        return Dict([(key, _from_plain(child)) for key, child in plain.items()])
    if isinstance(plain, tuple):
        return Tuple(map(_from_plain, plain))
    name, dtype, arguments = plain
    kind: Any = next(kind for kind in _ARGUMENTS if kind.__name__ == name)
    return kind(**arguments) if kind in (MultiBinary, Text) else kind(**arguments, dtype=dtype)

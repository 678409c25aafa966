"""Steps, batches, and nests: arrays held in dicts and tuples of any depth."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Nest = Any
"""An array or tensor, or a dict or tuple of nests."""

_BRANCHES = (dict, tuple)

DEFAULT_MODULE = "default"
"""The id of the only module, when there is one policy."""

FIRST_STEP = "first_step"
"""In transitions of several steps, the field with the outcome of the first of them."""

_UNKNOWN = {
    "action_mask": 1,
    "next_action_mask": 1,
    "weight": 1,
    "env": -1,
    "version": -1,
    "id": -1,
}
"""What stands for a field in rows that lack it. For any other field it is 0."""

OVER_RANKS = threading.local()
"""In a group, its `pool` turns the mean of one rank's shard into that of the whole batch."""


class Step(NamedTuple):
    """What an env returned. After a reset the reward is 0 and both flags are false.

    From a vector env, each field has a row per env.
    """

    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Any

    @property
    def done(self) -> Any:
        return self.terminated | self.truncated


class Steps(dict[Any, Step]):
    """A `Step` by agent. `done` says that the whole episode is over."""

    done = False


class Batch(dict[str, Nest]):
    """Named nests that share their leading axes. `batch.reward` is `batch["reward"]`.

    A batch from Loops is `[time, batch, ...]` and holds `obs`, `action`, `reward`, `next_obs`,
    `terminated`, `truncated`, `log_prob`, `version`, `env` and the dict `extras`. It may also
    hold `action_mask`; a recurrent model's `state` and `next_state`; and `valid`, which is false
    where a vector env spent the step on a reset.
    """

    def __getattr__(self, name: str) -> Nest:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The batch has no {name!r}. It has: {', '.join(self)}.") from None

    def __setattr__(self, name: str, value: Nest) -> None:
        self[name] = value

    def mean(self, values: "Tensor") -> "Tensor":
        """The mean of a tensor whose leading axes are those of the steps, over the valid steps."""
        if "valid" not in self:
            return values.mean()
        values = values.reshape(*self.valid.shape, -1).mean(-1)
        return values.where(self.valid, 0).sum() / self.valid.sum().clamp_min(1)

    def standardize(self, values: "Tensor") -> "Tensor":
        """Such a tensor with mean 0 and deviation 1 over the valid steps, unless all are equal."""
        pool = getattr(OVER_RANKS, "pool", None) or (lambda mean: mean)
        centred = values - (mean := pool(self.mean(values)))
        deviation = pool(self.mean(centred.square())).sqrt()
        # Equal values can differ from their mean by its rounding.
        return (centred / (deviation + 1e-8)).where(deviation > 1e-6 * mean.abs(), values)

    def where_valid(self, nest: Nest) -> Nest:
        """The valid steps of arrays that have the batch's leading axes. They may come as rows."""
        return nest if "valid" not in self or self.valid.all() else take(nest, self.valid)

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        """A batch of `function(array)` for every array in this one."""
        return Batch(map_nest(function, self))

    def rows(self) -> "Batch":
        """With the leading axes of `reward`, such as `[time, batch]`, as one."""
        rank = self.reward.ndim
        return self.map(lambda x: x.reshape(math.prod(x.shape[:rank]), *x.shape[rank:]))

    def one_step(self) -> "Batch":
        """With each transition cut to its first step, where replay has kept what that led to."""
        kept = {key: x for key, x in self.items() if key != FIRST_STEP}
        return Batch({**kept, **self[FIRST_STEP]}) if FIRST_STEP in self else self

    def join(self, other: Mapping[str, Nest]) -> "Batch":
        """Its rows and then the other's. They may be arrays or tensors.

        In rows that lack a field, a mask allows every action, `weight` is 1, `env`, `version` and
        `id` are -1, and anything else, such as an entry of `extras`, is 0.
        """
        first, second = dict(self), dict(other)
        if first.keys() != second.keys() or "extras" in first:
            first, second = _with_fields_of(second, first), _with_fields_of(first, second)
        return Batch(map_nest(_joined, first, second))


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, np.ndarray):
        return np.concatenate([first, second])
    import torch  # A Remote needs none.

    return torch.cat([first, second])


def _with_fields_of(other: dict[str, Nest], own: dict[str, Nest]) -> dict[str, Nest]:
    rows = length(own)

    def blank(like: Any, value: int) -> Any:
        shape = (rows, *like.shape[1:])
        is_array = isinstance(like, np.ndarray)
        return np.full(shape, value, like.dtype) if is_array else like.new_full(shape, value)

    def filled(other: dict[str, Nest], own: dict[str, Nest]) -> dict[str, Nest]:
        result = dict(own)
        for key, like in other.items():
            if key == FIRST_STEP and key not in own:  # These rows have only one step.
                result[key] = filled(like, {name: own[name] for name in like if name in own})
            elif key not in own:
                result[key] = map_nest(functools.partial(blank, value=_UNKNOWN.get(key, 0)), like)
            elif isinstance(like, dict) and key not in ("obs", "next_obs", "action"):
                result[key] = filled(like, own[key])
        return result

    return filled(other, own)


def map_nest(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Apply `function` to the matching leaves of nests with one structure."""
    if isinstance(nest, dict):
        if not others:
            return {key: map_nest(function, x) for key, x in nest.items()}
        for other in others:
            if not isinstance(other, dict) or other.keys() != nest.keys():
                found = list(other) if isinstance(other, dict) else type(other).__name__
                raise ValueError(f"expected the same keys each time, got {list(nest)} and {found}")
        return {key: map_nest(function, x, *[o[key] for o in others]) for key, x in nest.items()}
    if isinstance(nest, tuple):
        return tuple(map_nest(function, *group) for group in zip(nest, *others, strict=True))
    return function(nest, *others)


def leaves(nest: Nest, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every leaf with its path, such as `obs['position']`."""
    if isinstance(nest, _BRANCHES):
        for key, child in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from leaves(child, f"{path}[{key!r}]")
    else:
        yield path, nest


def stack(nests: Sequence[Nest]) -> Nest:
    """Join nests along a new first axis."""
    return map_nest(lambda *rows: np.array(rows), *nests)


def concatenate(nests: Sequence[Nest], axis: int = 0) -> Nest:
    """Join nests along an axis that they have."""
    return map_nest(lambda *parts: np.concatenate(parts, axis), *nests)


def take(nest: Nest, index: Any) -> Nest:
    """`leaf[index]` for every leaf."""
    if isinstance(nest, dict):
        return {key: take(child, index) for key, child in nest.items()}
    return tuple(take(child, index) for child in nest) if isinstance(nest, tuple) else nest[index]


def assign(nest: Nest, index: Any, values: Nest) -> None:
    """`leaf[index] = value` for every leaf."""
    if isinstance(nest, _BRANCHES):
        for key in nest if isinstance(nest, dict) else range(len(nest)):
            assign(nest[key], index, values[key])
    else:
        nest[index] = values


def length(nest: Nest) -> int:
    """The size of the first axis."""
    return len(next(leaves(nest))[1] if isinstance(nest, _BRANCHES) else nest)

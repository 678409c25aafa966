"""Calls a goal env's `compute_reward` or `compute_terminated` for the rows of a batch, whether the
method takes one step or many. `Hindsight` uses this after it has changed the rows' goals."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.data import Batch, Nest, take
from asyncrl.replay import packed_info
from asyncrl.spaces import ACHIEVED, DESIRED

METHODS = "compute_reward", "compute_terminated"


def method_of(env: Any, name: str) -> Any:
    """The env's method of that name, looked up through its wrappers, or None."""
    env = getattr(env, "envs", [env])[0]
    if hasattr(env, "has_wrapper_attr"):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, None)


class GoalMethod:
    """Gives a number for each row. It passes all rows at once only if the results agree."""

    def __init__(self, method: Callable[..., ArrayLike], name: str, kept: Collection[str]) -> None:
        """`kept` are the keys of `info` that replay holds."""
        self._method, self._name, self._kept = method, name, kept
        self._takes_rows: bool | None = None

    def __call__(self, batch: Batch) -> np.ndarray:
        arguments = batch.next_obs[ACHIEVED], batch.next_obs[DESIRED], _infos(batch, self._kept)
        try:
            if self._takes_rows is None:
                return self._try_both(*arguments)
            return (self._at_once if self._takes_rows else self._one_by_one)(*arguments)
        except KeyError as error:
            raise ValueError(
                f"{self._name} asked for the key {error}, which Hindsight has not kept of that "
                "step's info. It keeps the entries that are read in a first episode of random "
                "actions. Have your Loop pass any other in the extras of agent.observe."
            ) from error

    def _try_both(self, *arguments: Nest) -> np.ndarray:
        results: list[np.ndarray | Exception] = []
        for call in self._one_by_one, self._at_once:
            try:
                results.append(call(*arguments))
            except Exception as error:
                results.append(error)
        each, together = results
        if isinstance(together, Exception):
            if isinstance(each, Exception):
                raise together if isinstance(together, KeyError) else each
            self._takes_rows = False
            return each
        if isinstance(each, Exception):
            each = together
        self._takes_rows = np.allclose(each, together)
        return together if self._takes_rows else each

    def _one_by_one(self, achieved: Nest, desired: Nest, infos: np.ndarray) -> np.ndarray:
        values = [self._method(take(achieved, i), take(desired, i), x) for i, x in enumerate(infos)]
        return self._checked(values, len(infos))

    def _at_once(self, achieved: Nest, desired: Nest, infos: np.ndarray) -> np.ndarray:
        return self._checked(self._method(achieved, desired, infos), len(infos))

    def _checked(self, values: object, rows: int) -> np.ndarray:
        result = np.asarray(values, np.float64)
        if result.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"{self._name} must give one number for each goal, but for {rows} goals it gave "
                f"the shape {list(result.shape)}. Reduce over axis=-1."
            )
        if not np.isfinite(result).all():
            raise ValueError(f"{self._name} gave NaN or an infinite value for a goal.")
        return result.reshape(rows)


class _KeptInfo(dict[str, object]):
    """Asking for a key that was not kept raises, since a default could differ from its value."""

    def __init__(self, entries: dict[str, object], kept: Collection[str]) -> None:
        super().__init__(entries)
        self._kept = kept

    def __contains__(self, key: object) -> bool:
        if not (found := super().__contains__(key)) and key not in self._kept:
            raise KeyError(key)
        return found

    def get(self, key: str, default: object = None) -> object:
        return self[key] if key in self else default  # noqa: SIM401


def _infos(batch: Batch, kept: Collection[str]) -> np.ndarray:
    """An `info` for each row, with what was kept of the env's own, and the Loop's `extras`."""
    rows, extras, packed = len(batch.reward), batch.get("extras"), batch.get(packed_info.KEY)
    if packed is None and not extras:
        return np.full(rows, _KeptInfo({}, kept))
    infos = [{}] * rows if packed is None else map(packed_info.unpack, packed)
    return np.array([_KeptInfo(x | take(extras or {}, i), kept) for i, x in enumerate(infos)])

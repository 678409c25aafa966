"""Rows into a batch and back, for `@remote(batch=...)`."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncrl.data import Nest, leaves, map_nest, take


def layout(row: Nest) -> Nest:
    """Rows are stacked only if this is equal, so that one odd row cannot spoil the others."""
    return map_nest(_layout_of_leaf, row)


def stack_rows(rows: Sequence[Nest]) -> Nest:
    """Arrays and numbers become arrays, tensors become tensors, and anything else a list."""
    return map_nest(_stack, *rows)


def split_rows(result: Nest, count: int) -> list[Nest]:
    """One result per caller. A method that returns nothing gives None to each."""
    if result is None:
        return [None] * count
    for path, leaf in leaves(result, "result"):
        found = len(leaf) if isinstance(leaf, list) else next(iter(_shape(leaf)), "no")
        if found != count:
            raise ValueError(
                f"A batched method must return one row per call, but for {count} calls its "
                f"{path} has {found} rows. Return an array or list with the batch axis first."
            )
    return [take(result, i) for i in range(count)]


def _layout_of_leaf(leaf: Any) -> list[object]:
    size = len(leaf) if type(leaf) is list else _shape(leaf)
    return [type(leaf), getattr(leaf, "dtype", None), size]


def _shape(value: Any) -> tuple[int, ...]:
    return getattr(value, "shape", ())


def _stack(*column: Any) -> Any:
    first = column[0]
    if "torch" in sys.modules and isinstance(first, sys.modules["torch"].Tensor):
        return sys.modules["torch"].stack(column)
    if isinstance(first, np.ndarray | np.generic | int | float):
        return np.array(column)
    return list(column)

"""Copies of arrays and tensors, and of the plain nests that hold them."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor


def copied(data: Any, device: Any = "cpu") -> Any:
    if isinstance(data, dict):
        return {key: copied(x, device) for key, x in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(copied(x, device) for x in data)
    return data.detach().to(device, copy=True) if isinstance(data, Tensor) else copy.copy(data)


def equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(equal(x, second[k]) for k, x in first.items())
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second


def differ_in_shape(array: Any, other: Any) -> bool:
    """Whether the first has rows, and the other does not have the same."""
    if not isinstance(array, np.ndarray | Tensor) or not array.ndim:
        return False
    return tuple(array.shape) != tuple(getattr(other, "shape", ()))


def overwrite(array: Any, values: Any) -> None:
    """In place, since an optimiser or a view may hold it. A read-only array is equal already."""
    if equal(copied(array), values):
        return
    if isinstance(array, Tensor):
        array.data.copy_(values)
    else:
        array[...] = values

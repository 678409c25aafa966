"""Copies, compares and overwrites the arrays in a user's attributes, for checkpoints."""

import copy

import numpy as np
import torch
from torch import Tensor

from asyncrl.data import Nest

Device = torch.device | str


def copied(data: Nest, device: Device = "cpu") -> Nest:
    if isinstance(data, dict):
        return {key: copied(x, device) for key, x in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(copied(x, device) for x in data)
    return data.detach().to(device, copy=True) if isinstance(data, Tensor) else copy.copy(data)


def equal(first: Nest, second: Nest) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(equal(x, second[k]) for k, x in first.items())
    if isinstance(first, Tensor):
        return torch.equal(first, second)
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second


def differ_in_shape(array: object, other: object) -> bool:
    """Whether `array` is an array with at least one axis, and `other` has a different shape."""
    if not isinstance(array, np.ndarray | Tensor) or not array.ndim:
        return False
    return tuple(array.shape) != tuple(getattr(other, "shape", ()))


def overwrite(array: np.ndarray | Tensor, values: Nest) -> None:
    """Write in place, because an optimiser or a view may hold the array. An array that is already
    equal is not written, since it may be read-only."""
    if equal(copied(array), values):
        return
    if isinstance(array, Tensor):
        array.data.copy_(values)
    else:
        array[...] = values

"""Saved entries that are loaded into whatever the owner has at their path, once it has anything.

They are the state of a network that the constructor no longer makes, and all entries of format 1,
which holds plain `data` and no description of how to make an object.
"""

import enum
from collections import deque
from typing import Any

from torch import Tensor

from asyncrl.attributes import arrays, kinds
from asyncrl.attributes.paths import Slot

_OF_A_MEMBER = "_name_", "_value_", "_sort_order_"


def load_data(path: str, data: Any, slots: dict[str, Slot], device: Any, same_shapes: bool) -> bool:
    """False if it has yet no place. With `same_shapes`, an array of another shape is left alone."""
    parent, _, name = path.rpartition(".")
    if parent in slots and name in _OF_A_MEMBER and isinstance(slots[parent].value, enum.Enum):
        if name == "_name_":  # Format 1 has the attributes of the member that was held.
            slots[parent].assign(type(slots[parent].value)[data])
    elif path not in slots:
        return False
    elif not (same_shapes and arrays.differ_in_shape(slots[path].value, data)):
        _assign(slots[path], data, device)
    return True


def _assign(slot: Slot, data: Any, device: Any) -> None:
    """In place where an optimiser may hold it, or where its type does not travel."""
    value = slot.value
    data = arrays.copied(data, value.device if isinstance(value, Tensor) else device)
    learns = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    if learns and isinstance(data, Tensor):
        value.data.copy_(data)
    elif any(
        isinstance(value, x) and isinstance(data, y) for x, y in ((dict, dict), (deque, list))
    ):
        kinds.fill(value, kinds.items_of(data))
    elif isinstance(slot.holder, tuple):
        arrays.overwrite(value, arrays.copied(data))
    else:
        slot.assign(data)

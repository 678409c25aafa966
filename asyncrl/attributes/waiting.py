"""Loads attributes from a checkpoint of format 1, which holds plain `data` for each path.

That format does not say how to make an object. So `Attributes` keeps each entry waiting, and calls
`load_data` again until the user's object has something at the entry's path.
"""

import enum
from collections import deque

from torch import Tensor

from asyncrl.attributes import arrays, kinds
from asyncrl.attributes.arrays import Device
from asyncrl.attributes.paths import Slot
from asyncrl.data import Nest

_OF_A_MEMBER = "_name_", "_value_", "_sort_order_"
_SAVED_AS = {dict: dict, deque: list}


def load_data(path: str, data: Nest, slots: dict[str, Slot], device: Device, by_row: bool) -> bool:
    """Return False if `path` has no place yet. `by_row` skips an array of another shape."""
    parent, _, name = path.rpartition(".")
    if parent in slots and name in _OF_A_MEMBER and isinstance(slots[parent].value, enum.Enum):
        if name == "_name_":  # Format 1 has the attributes of the member that was held.
            slots[parent].assign(type(slots[parent].value)[data])
    elif path not in slots:
        return False
    elif not (by_row and arrays.differ_in_shape(slots[path].value, data)):
        _assign(slots[path], data, device)
    return True


def _assign(slot: Slot, data: Nest, device: Device) -> None:
    """Write in place if an optimiser may hold the value, or if format 1 lost the value's type."""
    value = slot.value
    data = arrays.copied(data, value.device if isinstance(value, Tensor) else device)
    learns = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    if learns and isinstance(data, Tensor):
        value.data.copy_(data)
    elif any(isinstance(value, x) and isinstance(data, y) for x, y in _SAVED_AS.items()):
        kinds.fill(value, kinds.items_of(data))
    elif isinstance(slot.holder, tuple):
        arrays.overwrite(value, arrays.copied(data))
    else:
        slot.assign(data)

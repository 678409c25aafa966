"""Copies between the host and a device, which leave the host free to queue more work."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.data import Batch, Nest, leaves, map_nest
from asyncrl.internals import tensor_version
from asyncrl.lazy import Deferred, as_stored

_WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.float64}
"""torch lacks most operations on these, such as writing to some of their places."""


def upload(array: Any, device: torch.device) -> Tensor:
    """Through a pinned buffer, which torch reuses once the copy is done. On a CPU, a view."""
    source = torch.from_numpy(array) if type(array) is np.ndarray else torch.as_tensor(array)
    source = source.to(_WIDER[source.dtype]) if source.dtype in _WIDER else source
    if not source.is_cpu:
        return source.to(device)
    if device.type == "cpu":
        return source
    staged = source.contiguous().pin_memory()
    tensor: Any = staged.to(device, non_blocking=True)
    if not tensor.is_inference():
        tensor.uploaded_from = staged, tensor_version(tensor)
    return tensor


def upload_batch(batch: Batch, device: torch.device) -> Batch:
    """A deferred field is made on the device, from arrays that are each sent once."""
    sent: dict[int, Tensor] = {}

    def move(leaf: Any) -> Nest:
        if isinstance(leaf, Deferred):
            return leaf.function(*map_nest(move, leaf.args))
        sent[id(leaf)] = sent[id(leaf)] if id(leaf) in sent else upload(leaf, device)
        return sent[id(leaf)]

    return Batch(map_nest(move, as_stored(batch)))


def on_host(tensor: Tensor) -> Tensor:
    """Its values, to read. They cost no wait if `upload` made it and nothing has changed it."""
    staged, version = getattr(tensor, "uploaded_from", (None, None))
    return staged if staged is not None and version == tensor_version(tensor) else tensor.cpu()


def download(nest: Nest) -> Nest:
    """Copies of all its tensors on the CPU, for one wait on each device."""
    copies = map_nest(lambda x: x.detach().to("cpu", non_blocking=True, copy=True), nest)
    for device in {x.device for _, x in leaves(nest) if not x.is_cpu}:
        torch.get_device_module(device).current_stream(device).synchronize()
    return copies


def true_rows(mask: Tensor) -> Tensor:
    """Where a flattened mask is true. Indexing by the mask itself would wait for its device."""
    return upload(on_host(mask).flatten().nonzero()[:, 0], mask.device)


def download_shared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `download`, but a tensor that has several names is copied once and keeps them all."""
    copies = download({id(x): x for x in tensors.values()})
    return {name: copies[id(x)] for name, x in tensors.items()}

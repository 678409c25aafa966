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
_HOST = torch.device("cpu")
_ALIGNMENT = 256
"""Bytes. A compiled kernel would first copy a tensor that began at an odd address."""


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


def upload_together(nest: Nest, device: torch.device) -> Nest:
    """As `upload` of each array, but a device gets them all in one copy."""
    sources = map_nest(lambda array: upload(array, _HOST), nest)
    if device.type == "cpu":
        return sources
    starts, size = {}, 0
    for _, source in leaves(sources):
        starts[id(source)], size = size, size + -(-source.nbytes // _ALIGNMENT) * _ALIGNMENT

    def place_in(buffer: Tensor, source: Tensor) -> Tensor:
        start = starts[id(source)]
        return buffer[start : start + source.nbytes].view(source.dtype).view(source.shape)

    staged = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    for _, source in leaves(sources):
        place_in(staged, source).copy_(source)
    sent = staged.to(device, non_blocking=True)
    return map_nest(lambda source: place_in(sent, source), sources)


def upload_aside(nest: Nest, device: torch.device) -> Nest:
    """On a stream of its own, so that no kernel queues behind the copies. This waits for them."""
    module = torch.get_device_module(device)
    stream = module.Stream(device)
    with module.device(device), module.stream(stream), torch.inference_mode():
        tensors = map_nest(lambda array: upload(array, device), nest)
        stream.synchronize()
    return tensors


def wait_for(device: torch.device) -> None:
    """Until it has done all that this thread has queued."""
    if device.type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()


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
    for device in {x.device for _, x in leaves(nest)}:
        wait_for(device)
    return copies


def true_rows(mask: Tensor) -> Tensor:
    """Where a flattened mask is true. Indexing by the mask itself would wait for its device."""
    return upload(on_host(mask).flatten().nonzero()[:, 0], mask.device)


def download_shared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `download`, but a tensor that has several names is copied once and keeps them all."""
    copies = download({id(x): x for x in tensors.values()})
    return {name: copies[id(x)] for name, x in tensors.items()}

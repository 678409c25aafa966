"""Copies batches, weights and results between the host and a device, with few waits."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.data import Batch, Nest, leaves, map_nest
from asyncrl.internals import tensor_version
from asyncrl.lazy import Deferred, as_stored

_WIDER = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.float64}
"""The dtypes to use in place of unsigned ones, for which torch lacks most operations."""
_HOST = torch.device("cpu")
_ALIGNMENT = 256
"""In bytes. A compiled kernel would first copy a tensor that began at an unaligned address."""


def upload(array: Nest, device: torch.device) -> Tensor:
    """Copy to the device through a pinned buffer, without waiting. On a CPU this gives a view."""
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
    """Upload every array of a nest, all in one copy."""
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
    """Upload on a separate stream, so that no kernel queues behind the copies, and wait for it."""
    module = torch.get_device_module(device)
    stream = module.Stream(device)
    with module.device(device), module.stream(stream), torch.inference_mode():
        tensors = map_nest(lambda array: upload(array, device), nest)
        stream.synchronize()
    return tensors


def wait_for(device: torch.device) -> None:
    """Wait until the device has done all the work that this thread has queued."""
    if device.type != "cpu":
        torch.get_device_module(device).current_stream(device).synchronize()


def upload_batch(batch: Batch, device: torch.device) -> Batch:
    """Upload each array once. A deferred field is computed on the device from its arguments."""
    sent: dict[int, Tensor] = {}

    def move(leaf: Nest) -> Nest:
        if isinstance(leaf, Deferred):
            return leaf.function(*map_nest(move, leaf.args))
        sent[id(leaf)] = sent[id(leaf)] if id(leaf) in sent else upload(leaf, device)
        return sent[id(leaf)]

    return Batch(map_nest(move, as_stored(batch)))


def on_host(tensor: Tensor) -> Tensor:
    """The tensor on the CPU, to read only. An unchanged result of `upload` costs no wait."""
    staged, version = getattr(tensor, "uploaded_from", (None, None))
    return staged if staged is not None and version == tensor_version(tensor) else tensor.cpu()


def download(nest: Nest) -> Nest:
    """Copy all the tensors of a nest to the CPU, with one wait for each device."""
    copies = map_nest(lambda x: x.detach().to("cpu", non_blocking=True, copy=True), nest)
    for device in {x.device for _, x in leaves(nest)}:
        wait_for(device)
    return copies


def true_rows(mask: Tensor) -> Tensor:
    """The indices at which a flattened mask is true. Indexing by the mask would wait for a GPU."""
    return upload(on_host(mask).flatten().nonzero()[:, 0], mask.device)


def download_shared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Like `download`, but a tensor that has several names is copied once and keeps them all."""
    copies = download({id(x): x for x in tensors.values()})
    return {name: copies[id(x)] for name, x in tensors.items()}

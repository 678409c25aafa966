"""Weights in a `SharedFile`, of which all the models on one machine use the same pages.

The file has the length of a header, then the header, and then the tensors' bytes.
"""

import itertools
import math
import mmap
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from asyncrl.internals import has_views
from asyncrl.rpc.shared import SharedFile

Weights = dict[str, Tensor]

_ALIGNMENT = 64
"""torch aligns its own tensors so. At other addresses, a matrix product may round differently."""
_LENGTH_BYTES = 8
_LEAST_SHARED_BYTES = 1 << 16


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    """Counted from the end of the header. A tensor with several names is stored once."""


_decode = msgspec.msgpack.Decoder(dict[str, _Entry]).decode


def write_weights(weights: Weights) -> SharedFile:
    """Put tensors that are on the CPU into a new file."""
    entries, contents, size = dict[int, _Entry](), {}, 0
    for key, tensor in {id(x): x for x in weights.values()}.items():
        tensor = tensor.detach()
        if not tensor.is_contiguous():  # A copy has no gaps, and keeps an order like channels_last.
            tensor = tensor.clone()
        dtype = str(tensor.dtype).removeprefix("torch.")
        entries[key] = _Entry(dtype, tuple(tensor.shape), tensor.stride(), size)
        contents[size] = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
        size += _aligned(tensor.nbytes or 1)
    header = msgspec.msgpack.encode({name: entries[id(x)] for name, x in weights.items()})
    start = _aligned(_LENGTH_BYTES + len(header))
    file = SharedFile.create(start + size)
    file.write(0, len(header).to_bytes(_LENGTH_BYTES) + header)
    for offset, content in contents.items():
        file.write(start + offset, content)
    return file.offer()


def read_weights(file: SharedFile) -> Weights:
    """Tensors over the file's own pages. Changing one changes it for this caller alone."""
    pages = file.map(mmap.ACCESS_COPY)
    end = _LENGTH_BYTES + int.from_bytes(pages[:_LENGTH_BYTES])
    entries, tensors = _decode(pages[_LENGTH_BYTES:end]), {}
    for dtype, shape, stride, offset in set(entries.values()):
        count, start = math.prod(shape) or 1, _aligned(end) + offset
        flat = torch.frombuffer(pages, dtype=getattr(torch, dtype), count=count, offset=start)
        tensors[offset] = flat.as_strided(shape, stride)
    return {name: tensors[entry.offset] for name, entry in entries.items()}


def load_shared(model: nn.Module, file: SharedFile) -> None:
    """Load a model that is on the CPU. Its large tensors become the file's, and are not copied.

    A tensor of which the model keeps a view is copied into, since the view would not follow.
    """
    weights = read_weights(file)
    for name, own in _replaceable(model) if file.size >= _LEAST_SHARED_BYTES else ():
        if name in weights and _form(own) == _form(weights[name]):
            own.data = weights[name]
    model.load_state_dict(weights)  # torch does not copy a tensor onto itself.


def free_weights(model: nn.Module) -> None:
    """Give back the memory of what `load_shared` will replace. Until then, those tensors are 0."""
    loads_all = type(model).load_state_dict is nn.Module.load_state_dict
    saved = list(model.state_dict()) if loads_all else []
    for name, own in _replaceable(model):
        if name in saved and own.is_contiguous():
            untouched = mmap.mmap(-1, own.nbytes, access=mmap.ACCESS_COPY)
            own.data = torch.frombuffer(untouched, dtype=own.dtype).view(own.shape)


def _replaceable(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, own in itertools.chain(model.named_parameters(), model.named_buffers()):
        if own.nbytes >= _LEAST_SHARED_BYTES and not has_views(own):
            yield name, own


def _form(tensor: Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT

"""Values as a msgpack header plus raw array buffers. Nothing is pickled."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy import ndarray  # Read for every value, and numpy's attributes are slow to look up.

Buffer = Any
"""Anything with the buffer protocol."""

_TUPLE, _SET, _ARRAY, _SCALAR, _TENSOR, _BIG_INT, _PAIRS, _BF16, _RECORD = range(9)
_CONTAINERS: dict[int, Any] = {_TUPLE: tuple, _SET: set, _PAIRS: dict}
_BYTE = np.dtype(np.uint8)
_PLAIN = frozenset({type(None), bool, float, str, bytes})
# A frame of its own costs more than copying an array of up to this many bytes into the header.
_INLINE_BYTES = 16_384

_FIELDS: dict[type, list[str]] = {}
_RECORDS: dict[str, type] = {}

T = TypeVar("T", bound=type)

_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.decode
_decode_array = msgspec.msgpack.Decoder(tuple[str, list[int], int | bytearray]).decode
_dtype_named = functools.lru_cache(np.dtype)
_Ext = msgspec.msgpack.Ext


class _Lent:
    def __init__(self, code: int, array: np.ndarray) -> None:
        self.code, self.array = code, array
        self.bytes = array.ravel().view(_BYTE)


def record(cls: T) -> T:
    """Mark a dataclass or a named tuple, so that its instances arrive as instances.

    A message names only the class, and the receiver builds no class that it has not marked itself.
    """
    if dataclasses.is_dataclass(cls):
        _FIELDS[cls] = [field.name for field in dataclasses.fields(cls) if field.init]
    else:
        _FIELDS[cls] = list(vars(cls)["_fields"])
    _RECORDS[cls.__name__] = cls
    return cls


def lend(value: Any) -> Any:
    """A large array or tensor that nobody will change, to be sent without being copied.

    It arrives as itself. If a message has the result in several places, it is sent once.
    """
    code, array = _as_array(value) if _is_tensor(value) else (_ARRAY, value)
    large = isinstance(array, np.ndarray) and array.nbytes > _INLINE_BYTES
    return _Lent(code, array) if large else value


def encode(value: Any, buffers: list[Buffer]) -> bytes:
    """The header for `value`. Its large arrays are copied, as uint8, to the end of `buffers`."""
    return _encode(_pack(value, buffers))


def decode(header: Buffer, buffers: Sequence[Buffer]) -> Any:
    """The value that `encode` was given. Its arrays are writable."""
    return _decode(header, ext_hook=functools.partial(_unpack, buffers))


def _pack(value: Any, buffers: list[Buffer]) -> Any:
    if (kind := type(value)) in _PLAIN:
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**64 else _Ext(_BIG_INT, hex(value).encode())
    if isinstance(value, ndarray):
        return _pack_array(_ARRAY, value, buffers)
    if fields := _FIELDS.get(kind):
        values = [_pack(getattr(value, name), buffers) for name in fields]
        return _Ext(_RECORD, _encode((kind.__name__, values)))
    if isinstance(value, list):
        return [_pack(x, buffers) for x in value]
    if isinstance(value, dict):
        if not value:  # As most calls' keywords are.
            return {}
        if set(map(type, value)) == {str}:
            return {key: _pack(x, buffers) for key, x in value.items()}
        return _Ext(_PAIRS, encode([list(pair) for pair in value.items()], buffers))
    if isinstance(value, (tuple, set, frozenset)):
        items = [_pack(x, buffers) for x in value]
        return _Ext(_TUPLE if isinstance(value, tuple) else _SET, _encode(items))
    if isinstance(value, np.generic):
        return _pack_array(_SCALAR, np.asarray(value), buffers)
    if kind is _Lent:
        if not any(buffer is value.bytes for buffer in buffers):
            buffers.append(value.bytes)
        place = next(i for i, buffer in enumerate(buffers) if buffer is value.bytes)
        return _Ext(value.code, _encode((_name_of(value.array.dtype), value.array.shape, place)))
    if _is_tensor(value):
        return _pack_array(*_as_array(value), buffers)
    raise TypeError(
        f"A {kind.__name__} cannot be sent over RPC. Send arrays, tensors, numbers, text, "
        "bytes and None, alone or in lists, tuples, sets and dicts."
    )


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _as_array(tensor: Any) -> tuple[int, np.ndarray]:
    """numpy has no bf16, so its bits go as integers."""
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return _BF16, tensor.detach().view(torch.int16).numpy(force=True)
    return _TENSOR, tensor.numpy(force=True)


def _pack_array(code: int, array: np.ndarray, buffers: list[Buffer]) -> Any:
    dtype = _name_of(array.dtype)
    if large := array.nbytes > _INLINE_BYTES:
        buffers.append(np.asarray(array).flatten().view(_BYTE))
    content = len(buffers) - 1 if large else array.tobytes()
    return _Ext(code, _encode((dtype, array.shape, content)))


@functools.lru_cache
def _name_of(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "OVT":
        raise TypeError(f"An array of dtype {dtype} cannot be sent over RPC. Use numbers.")
    return dtype.str


def _unpack(buffers: Sequence[Buffer], code: int, data: memoryview) -> Any:
    if code == _RECORD:
        name, values = decode(data, buffers)
        return _RECORDS[name](*values)
    if code in _CONTAINERS:
        return _CONTAINERS[code](decode(data, buffers))
    if code == _BIG_INT:
        return int(bytes(data), 16)
    dtype, shape, content = _decode_array(data)
    if isinstance(content, bytearray):
        array: ndarray = ndarray(shape, _dtype_named(dtype), content)
    else:
        array = ndarray(shape, _dtype_named(dtype), buffers[content])
        array = array if array.flags.behaved else array.copy()  # Writable and aligned.
    if code in (_TENSOR, _BF16):
        import torch

        tensor = torch.from_numpy(array)
        return tensor.view(torch.bfloat16) if code == _BF16 else tensor
    return array[()] if code == _SCALAR else array

"""Packs the `info` entries that hindsight needs into rows of bytes, which replay can store."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from asyncrl.errors import ConfigError

KEY = "packed_info"
_LENGTH = 4
"""The bytes at the start of a row, which count the rest. A row of zeros is an empty `info`."""
_ARRAY = 1


class InfoPacker(NamedTuple):
    keys: tuple[str, ...]
    size: int
    """The bytes of a row."""

    @classmethod
    def fitting(cls, keys: Collection[str], infos: Iterable[Mapping[str, object]]) -> "InfoPacker":
        """A packer with room for twice the largest of `infos`, and for keys that they all lack."""
        names = tuple(sorted(keys, key=str))
        largest = max(len(_encode(names, dict.fromkeys(names, 0.0) | dict(x))) for x in infos)
        return cls(names, 1 << (2 * largest + _LENGTH).bit_length())

    def pack(self, info: Mapping[str, object]) -> np.ndarray:
        content = _encode(self.keys, info)
        if len(content) + _LENGTH > self.size:
            raise ValueError(
                f"Hindsight keeps {self.size} bytes of each step's info for compute_reward, but "
                f"the entries {list(self.keys)} now take {len(content)}. Give them a fixed size."
            )
        row = len(content).to_bytes(_LENGTH) + content
        return np.frombuffer(row.ljust(self.size, b"\0"), np.uint8)


def unpack(row: np.ndarray) -> dict[str, object]:
    content = row.tobytes()
    length = int.from_bytes(content[:_LENGTH])
    return _DECODER.decode(content[_LENGTH : _LENGTH + length]) if length else {}


def _encode(keys: tuple[str, ...], info: Mapping[str, object]) -> bytes:
    try:
        return _ENCODER.encode({key: info[key] for key in keys if key in info})
    except TypeError as error:
        raise ConfigError(
            f"compute_reward reads {list(keys)} of info, so Hindsight must keep them, but one "
            f"holds {error}. Use numbers, text, numpy arrays, or lists and dicts of those."
        ) from None


def _from_numpy(value: object) -> msgspec.msgpack.Ext:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        raise TypeError(f"a {type(value).__name__}")
    parts = value.dtype.str, value.shape, value.tobytes()
    return msgspec.msgpack.Ext(_ARRAY, msgspec.msgpack.encode(parts))


def _to_numpy(code: int, data: memoryview) -> np.ndarray | np.generic:
    dtype, shape, content = msgspec.msgpack.decode(data)
    return np.frombuffer(content, dtype).reshape(shape).copy()[()]


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_from_numpy)
_DECODER = msgspec.msgpack.Decoder(ext_hook=_to_numpy)

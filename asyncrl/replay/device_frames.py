"""A copy of replay's pool of observation frames on a GPU, so that a sample's observations need no
upload. `Frames` writes each frame to both pools, at the same index, or place."""

import numpy as np
import torch
from torch import Tensor

from asyncrl.compute.transfers import upload


class DeviceFrames:
    def __init__(self, device: str, shape: tuple[int, int]) -> None:
        """`shape` is the number of frames, and the bytes of each."""
        self._device = torch.device(device)
        self._pool = torch.empty(shape, dtype=torch.uint8, device=device)

    def write(self, places: np.ndarray, frames: np.ndarray) -> None:
        self._pool.index_copy_(0, self._index(places), upload(frames, self._device))

    def read(self, places: np.ndarray, dtype: np.dtype) -> Tensor:
        """For each row of `places`, its frames joined into one row of `dtype` elements."""
        frames = self._pool.index_select(0, self._index(places)).view(len(places), -1)
        return frames.view(torch.from_numpy(np.zeros(0, dtype)).dtype)

    def grow(self, frames: int) -> bool:
        """Enlarge the pool. If the device has no room, return False: this copy is then useless."""
        try:
            grown = self._pool.new_empty((frames, self._pool.shape[1]))
        except torch.OutOfMemoryError:
            return False
        grown[: len(self._pool)] = self._pool
        self._pool = grown
        return True

    def _index(self, places: np.ndarray) -> Tensor:
        return upload(places.ravel().astype(np.int64), self._device)

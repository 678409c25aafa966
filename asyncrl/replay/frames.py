"""Stores each frame of replay's observations once, although `next_obs` and frame stacks repeat it.
`Storage` has one `Frames` for each array of an observation, and a slot for each step."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from asyncrl.data import Nest

_DEEPEST_STACK = 16
_SMALLEST_FRAME = 64
"""In bytes. The references to a smaller frame would cost more than its copies."""


def depth(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    """The frames in one observation, if its first axis could be a stack. Otherwise 1."""
    large = math.prod(shape[1:]) * np.dtype(dtype).itemsize >= _SMALLEST_FRAME
    return shape[0] if large and shape[0] <= _DEEPEST_STACK else 1


class Frames:
    """A pool of frames, and for each slot the indices, or places, of its frames in the pool.

    Frames are shared only where their bytes are equal, so what is read is what was written,
    whatever an env or a Loop does. The pool grows if few frames can be shared.
    """

    def __init__(
        self, capacity: int, shape: tuple[int, ...], dtype: DTypeLike, device: str | None
    ) -> None:
        self._shape, self._dtype, self._depth = shape, np.dtype(dtype), depth(shape, dtype)
        self.places = np.zeros((capacity, 2, self._depth), np.int32)
        """For each slot, the places of the frames of `obs` and of `next_obs`."""
        size = math.prod(shape) * self._dtype.itemsize // self._depth
        self._pool = np.empty((capacity, size), np.uint8)
        self._on_device = None
        if device:
            from asyncrl.replay.device_frames import DeviceFrames  # It imports torch.

            self._on_device = DeviceFrames(device, (capacity, size))
        self._users = np.zeros(capacity, np.int32)
        self._free = np.arange(capacity, dtype=np.int32)[::-1].copy()
        self._free_count = capacity

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.places, self._pool, self._users, self._free))

    def read(self, slots: np.ndarray, following: bool, on_host: bool = False) -> Nest:
        """The slots' `obs`, or with `following` their `next_obs`, from the device if possible."""
        places = self.places[slots, int(following)]
        if self._on_device and not on_host:
            return self._on_device.read(places, self._dtype).reshape(-1, *self._shape)
        frames = self._pool.take(places, 0)
        return frames.reshape(len(slots), -1).view(self._dtype).reshape(-1, *self._shape)

    def store(
        self, obs: np.ndarray, next_obs: np.ndarray, before: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take in `[time, batch]`. `before` is the slot of each column's last step, or -1.

        Gives each step's places, which `hold` must get, and whether its `obs` is the `next_obs`
        of the step before.
        """
        time, width = obs.shape[:2]
        # Each column is a chain of stacks: the `next_obs` before it, then obs, next_obs, obs...
        stacks = np.empty((2 * time + 1, width, self._depth, self._pool.shape[1]), np.uint8)
        carried = self.places[before, 1]
        stacks[0] = self._pool[carried]
        for start, array in [(1, obs), (2, next_obs)]:
            raw = np.ascontiguousarray(array, self._dtype).reshape(time, width, -1).view(np.uint8)
            stacks[start::2] = raw.reshape(time, width, self._depth, -1)
        own = np.arange(math.prod(stacks.shape[:3])).reshape(stacks.shape[:3])
        source = own.copy()

        def share(later: Any, earlier: Any, where: object = True) -> Nest:
            same = (stacks[later] == stacks[earlier]).all(-1) & where
            np.copyto(source[later], own[earlier], where=same)
            return same

        share(np.s_[1::2, :, 1:], np.s_[1::2, :, :-1])  # The padding at an episode's start.
        share(np.s_[2::2, :, :-1], np.s_[1::2, :, 1:])  # A stack that has moved on by a frame.
        known = np.ones((time, width, 1), bool)
        known[0, :, 0] = before >= 0
        continues = share(np.s_[1::2], np.s_[:-1:2], known).all(-1)
        roots = source.ravel()
        while not np.array_equal(roots, further := roots[roots]):
            roots = further
        new = np.flatnonzero(roots == own.ravel())[carried.size :]
        places = np.empty(len(roots), np.int32)
        places[: carried.size] = carried.ravel()
        places[new] = self._allocate(len(new))
        self._write(places[new], stacks.reshape(len(roots), -1)[new])
        return places[roots[carried.size :]].reshape(time, 2, width, -1).swapaxes(1, 2), continues

    def hold(self, slots: np.ndarray, places: np.ndarray, kept: np.ndarray, filled: int) -> None:
        """Give the `kept` steps' places to `slots`, of which those below `filled` were in use."""
        old = self.places[slots[slots < filled]].ravel()
        self.places[slots] = places[kept]
        np.add.at(self._users, places[kept].ravel(), np.int32(1))
        np.subtract.at(self._users, old, np.int32(1))
        loose = np.concatenate([old, places[~kept].ravel()])
        self._release(np.unique(loose[self._users[loose] == 0]))

    def state_dict(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        used, numbers = np.unique(self.places[slots], return_inverse=True)
        places = numbers.astype(np.int32).reshape(-1, *self.places.shape[1:])
        return {"places": places, "pool": self._pool[used]}

    def load(
        self, state: dict[str, np.ndarray], rows: slice, slots: np.ndarray, filled: int
    ) -> None:
        """Load `rows` of a state into `slots`, of which those below `filled` were in use."""
        used, numbers = np.unique(state["places"][rows], return_inverse=True)
        places = self._allocate(len(used))
        for start in range(0, len(used), 1024):
            self._write(places[start : start + 1024], state["pool"][used[start : start + 1024]])
        held = places[numbers].reshape(-1, *self.places.shape[1:])
        self.hold(slots, held, np.ones(len(held), bool), filled)

    def _write(self, places: np.ndarray, frames: np.ndarray) -> None:
        self._pool[places] = frames
        if self._on_device:
            self._on_device.write(places, frames)

    def _allocate(self, count: int) -> np.ndarray:
        if count > self._free_count:
            size = len(self._pool)
            grown = size + count + size // 200
            for array in (self._pool, self._users, self._free):
                # In place: realloc moves a large block's pages, and does not copy them.
                array.resize((grown, *array.shape[1:]), refcheck=False)
            if self._on_device and not self._on_device.grow(grown):
                self._on_device = None
            self._release(np.arange(size, grown)[::-1])
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def _release(self, places: np.ndarray) -> None:
        self._free[self._free_count : self._free_count + len(places)] = places
        self._free_count += len(places)

"""An index of a `Buffer`'s steps by episode, which is built once a sampler asks about episodes."""

from array import array
from bisect import bisect_left
from itertools import repeat
from operator import getitem

import numpy as np

from asyncrl.replay.storage import Storage


class Episodes:
    """The slots of an episode share one array of its step ids, freed with the last slot."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._of_slot = np.empty(storage.capacity, object)
        self._known = 0
        """The first id that is not yet in the index."""

    def whole(self, id: int) -> np.ndarray:
        (ids,) = self._find(np.array([id]))
        return np.array(ids[bisect_left(ids, self._storage.held.start) :])

    def extent(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many held steps of its episode come before each, and how many after."""
        _, first, place, last = self._places(ids)
        return place - first, last - place

    def shift(self, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        episodes, first, place, last = self._places(ids)
        episodes, places = np.broadcast_arrays(episodes, np.clip(place + offsets, first, last))
        found = map(getitem, episodes.flat, places.ravel().tolist())
        return np.fromiter(found, np.int64).reshape(places.shape)

    def _places(self, ids: np.ndarray) -> tuple[np.ndarray, ...]:
        episodes, oldest = self._find(ids), self._storage.held.start
        first = np.fromiter(map(bisect_left, episodes.flat, repeat(oldest)), np.int64)
        place = np.fromiter(map(bisect_left, episodes.flat, ids.ravel().tolist()), np.int64)
        last = np.fromiter(map(len, episodes.flat), np.int64) - 1
        return episodes, *(x.reshape(ids.shape) for x in (first, place, last))

    def _find(self, ids: np.ndarray) -> np.ndarray:
        storage, held, capacity = self._storage, self._storage.held, self._storage.capacity
        new = np.arange(max(self._known, held.start), held.stop)
        slots, self._known = storage.slots(new), held.stop
        for id, slot, back in np.stack([new, slots, storage.behind[slots]], 1).tolist():
            goes_on = back and id - back in held
            episode = self._of_slot[(slot - back) % capacity] if goes_on else array("q")
            episode.append(id)
            self._of_slot[slot] = episode
            if len(episode) > 2 * capacity:  # It may be endless.
                del episode[:capacity]
        return self._of_slot[storage.slots(ids)]

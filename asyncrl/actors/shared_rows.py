"""Large observations in shared memory, which a model server on the same machine reads in place."""

import mmap
from dataclasses import dataclass, replace

import numpy as np

from asyncrl.data import Nest, map_nest
from asyncrl.rpc.codec import record
from asyncrl.rpc.shared import Gone, SharedFile

_LEAST_ROW_BYTES = 2048
"""Smaller rows cost less in the message itself."""


@record
@dataclass
class SharedRows:
    """In a request, it stands for some rows of an array that the actor keeps in a file."""

    file: SharedFile
    dtype: str
    shape: tuple[int, ...]
    rows: np.ndarray | None = None

    def over(self, pages: mmap.mmap) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, pages)


def make_shared(arrays: Nest) -> Nest:
    """A nest like `arrays`, with a new `SharedRows` for each large one and None for the others."""

    def share(array: np.ndarray) -> SharedRows | None:
        if array[0].nbytes < _LEAST_ROW_BYTES:
            return None
        return SharedRows(SharedFile.create(array.nbytes), array.dtype.str, array.shape)

    return map_nest(share, arrays)


def naming_rows(shared: Nest, taken: Nest, rows: np.ndarray) -> Nest:
    """`taken`, which has those rows of each array, but with only the names of the shared ones."""
    return map_nest(lambda own, x: replace(own, rows=rows) if own else x, shared, taken)


class RowReader:
    """A server's maps of its actors' files."""

    def __init__(self) -> None:
        self._arrays: dict[str, tuple[SharedFile, np.ndarray]] = {}

    def read(self, nest: Nest) -> Nest:
        """A nest with a copy of the rows in place of each `SharedRows`."""
        return map_nest(lambda x: self.open(x)[x.rows] if type(x) is SharedRows else x, nest)

    def open(self, shared: SharedRows) -> np.ndarray:
        if shared.file.key not in self._arrays:
            if not (file := shared.file.here()):
                raise Gone("The actor's observations cannot be opened. It may have died.")
            # A new file may be that of a replacement, so forget those of dead actors.
            self._arrays = {k: x for k, x in self._arrays.items() if x[0].is_at_its_path()}
            self._arrays[file.key] = shared.file, shared.over(file.map(mmap.ACCESS_READ))
        return self._arrays[shared.file.key][1]

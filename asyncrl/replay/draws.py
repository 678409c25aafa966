"""Minibatches that are drawn from several shards of replay, as if from one buffer.

Each row's shard is chosen in proportion to the shards' masses, which are the sums of their steps'
chances. The shard then draws the row as usual, so every step has its usual probability. A minibatch
has its rows in the order of their shards, and the learner's ranks take equal runs of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from asyncrl.data import Batch, concatenate, take
from asyncrl.rpc.codec import record


@record
class Draw(NamedTuple):
    """Where the rows of one policy's minibatches come from."""

    shards: np.ndarray
    """The shard of each row, as `[minibatch, row]`."""
    ranks: int

    @classmethod
    def choose(
        cls, masses: Sequence[float], count: int, size: int, ranks: int, random: np.random.Generator
    ) -> "Draw":
        shards = random.choice(len(masses), (count, size), p=np.divide(masses, sum(masses)))
        return cls(np.sort(shards).astype(np.uint16), ranks)

    def sizes(self, shard: int) -> list[int]:
        """How many rows of each minibatch that shard gives."""
        return (self.shards == shard).sum(1).tolist()

    def shards_for(self, rank: int) -> np.ndarray:
        """The shard of each row that the rank trains on, as `[minibatch, row]`."""
        return self.shards[:, self._ranks_of_rows() == rank]

    def split(self, shard: int, rows: Batch) -> dict[int, Batch]:
        """By rank, the pieces of a shard's rows, which are those of one minibatch after another."""
        ranks, axis = self._ranks_of_rows()[np.nonzero(self.shards == shard)[1]], row_axis(rows)
        if self.ranks == 1:
            return {0: rows}
        pieces = {}
        for rank in np.unique(ranks).tolist():
            pieces[rank] = Batch(take(rows, (*[slice(None)] * axis, np.flatnonzero(ranks == rank))))
        return pieces

    def join(self, rank: int, pieces: Sequence[Batch], factors: np.ndarray) -> Batch:
        """A rank's minibatches along a new first axis, from its pieces in their shards' order.

        `factors` is what `weight_factors` gave.
        """
        shards, axis = self.shards_for(rank), row_axis(pieces[0])
        index = shards.ravel().argsort(kind="stable").argsort().reshape(shards.shape)
        rows = Batch(concatenate(pieces, axis))
        batch = rows.map(lambda x: np.ascontiguousarray(np.moveaxis(x.take(index, axis), axis, 0)))
        if "weight" in batch and (factors != 1).any():
            factors = np.take_along_axis(factors, shards, 1).reshape(len(shards), *[1] * axis, -1)
            from_replay = batch.id >= 0 if "id" in batch else True  # And not from a dataset.
            batch.weight = (batch.weight * np.where(from_replay, factors, 1)).astype(np.float32)
        return batch

    def _ranks_of_rows(self) -> np.ndarray:
        size = self.shards.shape[1]
        return np.arange(size) * self.ranks // size


def weight_factors(least_chances: np.ndarray, beta: float) -> np.ndarray:
    """What turns each shard's importance weights into those of the whole minibatch.

    A shard weighs its rows against the least likely one that it drew. Both arrays are `[minibatch,
    shard]`, and a chance is infinite where the shard drew nothing by priority.
    """
    least, drew = least_chances.min(1, keepdims=True), np.isfinite(least_chances)
    return np.divide(least, least_chances, out=np.ones(drew.shape), where=drew) ** beta


def row_axis(batch: Batch) -> int:
    """Rows are on the last axis of `reward`. A sampler of sequences puts time before it."""
    return batch.reward.ndim - 1

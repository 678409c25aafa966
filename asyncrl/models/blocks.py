"""Lays out the forward passes of a repeatable run, so that no row depends on which others came.

A matrix product may round a row differently in a batch of another size, or at another position.
So the run's envs are cut into blocks. A pass always has the whole size of one block, with padding
for the envs that did not ask, and each env has a fixed position in it on any layout.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from asyncrl.data import Nest, concatenate, take

_LEAST_ENVS_FOR_QUESTIONS = 64


class Pass(NamedTuple):
    """Some rows of a request, which share one forward pass."""

    rows: np.ndarray | slice
    positions: np.ndarray
    """Where each of those rows goes in the pass."""
    size: int
    key: tuple[int, ...]
    """The same for this pass on any layout, so it can seed the pass."""


class Blocks(NamedTuple):
    most_rows: int
    """The size of a pass that suits the model and its device."""
    envs: int
    seats: int
    """How many agents of one env the policy can play. Each has a row of its own in `act`."""
    seed: int

    @property
    def size(self) -> int:
        """The rows of a pass of `act`."""
        return min(self.envs * self.seats, self.most_rows)

    def for_acts(self, numbers: np.ndarray) -> Iterator[Pass]:
        """`numbers` has each row's number among all the seats of the run."""
        blocks, positions = np.divmod(numbers, self.size)
        distinct = set(blocks.tolist())
        for block in distinct:
            rows = np.flatnonzero(blocks == block) if len(distinct) > 1 else slice(None)
            yield Pass(rows, positions[rows], self.size, (self.seed, block))

    def for_questions(self, envs: np.ndarray, counts: np.ndarray, seeded: bool) -> Iterator[Pass]:
        """`counts` says how many questions each row's env had asked before it.

        With few envs, each has several positions, which its questions take in turn. Rows can share
        a `seeded` pass only if their envs have gone round those positions equally often.
        """
        width = min(self.envs, max(self.most_rows, _LEAST_ENVS_FOR_QUESTIONS))
        depth = max(self.most_rows // width, 1)
        blocks, positions = np.divmod(envs, width)
        positions += counts % depth * width
        if not seeded:
            _, firsts, of_env = np.unique(envs, return_index=True, return_inverse=True)
            counts = counts - counts[firsts][of_env]
        rounds = counts // depth
        for block, round_number in set(zip(blocks.tolist(), rounds.tolist(), strict=True)):
            rows = np.flatnonzero((blocks == block) & (rounds == round_number))
            yield Pass(rows, positions[rows], width * depth, (self.seed, block, round_number))


def run_passes(passes: Iterator[Pass], run: Callable[[Pass], Nest]) -> Nest:
    """The outputs of all the passes, in the order of the request's rows."""
    rows, outputs = zip(*((each.rows, run(each)) for each in passes), strict=True)
    return take(concatenate(outputs), np.concatenate(rows).argsort()) if rows[1:] else outputs[0]

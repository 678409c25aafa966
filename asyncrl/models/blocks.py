"""Lays out the forward passes of a repeatable run, so that no row depends on which others came.

A matrix product may round a row differently in a batch of another size, or at another position.
So the run's envs are cut into blocks. A pass always has the whole size of one block, with padding
for the envs that did not ask, and each env has a fixed position in it on any layout.
"""

from collections.abc import Callable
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

    def for_acts(self, numbers: np.ndarray) -> list[Pass]:
        """`numbers` has each row's number among all the seats of the run."""
        size = self.size
        blocks, positions = np.divmod(numbers, size)
        if len(distinct := set(blocks.tolist())) == 1:
            return [Pass(slice(None), positions, size, (self.seed, distinct.pop()))]
        groups = {block: np.flatnonzero(blocks == block) for block in sorted(distinct)}
        return [Pass(rows, positions[rows], size, (self.seed, k)) for k, rows in groups.items()]

    def for_questions(self, envs: np.ndarray, counts: np.ndarray, seeded: bool) -> list[Pass]:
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
        keys = sorted(set(zip(blocks.tolist(), rounds.tolist(), strict=True)))
        groups = {key: np.flatnonzero((blocks == key[0]) & (rounds == key[1])) for key in keys}
        return [Pass(x, positions[x], width * depth, (self.seed, *k)) for k, x in groups.items()]


def run_passes(passes: list[Pass], inputs: Nest, run: Callable[..., Nest], *args: object) -> Nest:
    """What `run(pass, its inputs, *args)` gives for them all, in the order of the inputs' rows."""
    if len(passes) == 1:
        return run(passes[0], inputs, *args)
    outputs = concatenate([run(each, take(inputs, each.rows), *args) for each in passes])
    return take(outputs, np.r_[tuple(each.rows for each in passes)].argsort())

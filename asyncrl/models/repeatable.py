"""Forward passes whose result for an env does not depend on which others share them."""

from typing import Any, NamedTuple

import numpy as np

from asyncrl import seeds
from asyncrl.data import Nest, concatenate, take
from asyncrl.models.inference import Inference, Weights
from asyncrl.models.model import Model

Stamp = tuple[int, int, int]
"""Of an `act`: the version of its weights, its fragment's turn, and its place in that fragment."""


class Blocks(NamedTuple):
    size: int
    seed: int


class RepeatableInference(Inference):
    """The run's lanes are cut into blocks. A pass is always one whole block, padded if need be.

    A lane then has the same row of the same shapes on any layout, so its arithmetic rounds alike.
    torch is seeded from the block and the stamp, so that any model draws the same for that row.
    """

    def __init__(self, model: Model, blocks: Blocks, *args: Any, **options: Any) -> None:
        super().__init__(model, *args, **options)
        self._blocks = blocks
        self._versions: dict[int, Weights] = {}
        self._cold = bool(self._compiled)

    def receive(self, version: int, weights: Weights, oldest: int) -> None:
        kept = {key: x for key, x in self._versions.items() if key >= oldest}
        self._versions, self.newest = kept | {version: weights}, version

    def act(self, inputs: dict[str, Nest], *place: Any) -> dict[str, Nest]:
        """`place` is the rows' stamp, and the number in the run of each one's lane."""
        stamp, lanes = place
        if self._versions and stamp[0] != self.version:  # With none, its weights are fixed.
            self.load(stamp[0], self._versions[stamp[0]])
        blocks, slots = np.divmod(lanes, self._blocks.size)
        if len(numbers := set(blocks.tolist())) == 1:
            return self._act_block(inputs, stamp, numbers.pop(), slots)
        groups = {number: np.flatnonzero(blocks == number) for number in numbers}
        outputs = [self._act_block(take(inputs, x), stamp, k, slots[x]) for k, x in groups.items()]
        return take(concatenate(outputs), np.concatenate(list(groups.values())).argsort())

    def _act_block(
        self, inputs: dict[str, Nest], stamp: Stamp, block: int, slots: np.ndarray
    ) -> dict[str, Nest]:
        size = self._blocks.size
        if self._cold:  # The first call is eager, which rounds and draws otherwise.
            self._cold = False
            self._forward_padded(inputs, size, slots[:0])
        seeds.seed_torch(hash((self._blocks.seed, block, *stamp[1:])), self._device)
        if slots.tolist() == list(range(size)):
            return self._forward(inputs)
        return self._forward_padded(inputs, size, slots)


def make_inference(model: Model, blocks: Blocks | None, *args: Any, **options: Any) -> Inference:
    if blocks:
        return RepeatableInference(model, blocks, *args, **options)
    return Inference(model, *args, **options)

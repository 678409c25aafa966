"""The sum tree with which a prioritized `Buffer` draws slots in proportion to their weights."""

import numpy as np


class SumTree:
    """Node `i` holds the sum of nodes `2i` and `2i + 1`. Each call walks all its rows at once."""

    def __init__(self, capacity: int) -> None:
        self._depth = (capacity - 1).bit_length()
        self._nodes = np.zeros(2 << self._depth)
        self.weights = self._nodes[1 << self._depth :]

    @property
    def total(self) -> float:
        return float(self._nodes[1])

    def set(self, slots: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[slots] = weights
        nodes, children = slots + (1 << self._depth), self._nodes.reshape(-1, 2)
        for _ in range(self._depth):
            # Summed afresh: adding differences would let rounding errors pile up.
            nodes = nodes >> 1
            pairs = children.take(nodes, 0)
            self._nodes[nodes] = pairs[:, 0] + pairs[:, 1]

    def find(self, masses: np.ndarray) -> np.ndarray:
        """The slot at which the running sum passes each mass. Its weight is never 0."""
        nodes, children = np.ones(len(masses), np.int64), self._nodes.reshape(-1, 2)
        for _ in range(self._depth):
            left, right = children.take(nodes, 0).T
            onward = (masses >= left) & (right > 0)
            masses = masses - left * onward
            nodes = 2 * nodes + onward
        return nodes - (1 << self._depth)

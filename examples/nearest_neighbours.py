"""Remotes with no RL: four processes query one index, which answers them in batches.

python nearest_neighbours.py
"""

import asyncio

import numpy as np

import asyncrl

POINTS = np.random.default_rng(0).normal(size=(5000, 32))


class Index(asyncrl.Remote):
    def __init__(self, points: np.ndarray) -> None:
        self.points, self.norms = points, (points**2).sum(1)
        self.batches = 0

    @asyncrl.remote(batch=128)
    def nearest(self, query: np.ndarray) -> np.ndarray:
        self.batches += 1
        return (self.norms - 2 * query @ self.points.T).argmin(1)

    @asyncrl.remote
    def batches_so_far(self) -> int:
        return self.batches


async def search(index: Index, replica: int) -> tuple[int, int]:
    """Look up noisy copies of this replica's share of the points."""
    wanted = np.arange(replica, len(POINTS), 4)
    queries = POINTS[wanted] + np.random.default_rng(replica).normal(0, 0.1, (len(wanted), 32))
    found = await asyncio.gather(*(index.nearest(query) for query in queries))
    return int((found == wanted).sum()), await index.batches_so_far()


program = asyncrl.Program()
index = program.serve("index", Index, POINTS)
program.spawn("searchers", search, index, replicas=4)
right, batches = zip(*program.run("local")["searchers"], strict=True)
print(f"{sum(right)} of {len(POINTS)} queries found their point, in {max(batches)} batches.")

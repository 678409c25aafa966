r"""A custom Loop that adds an exploration bonus, from counts that every actor shares.

asyncrl train env.id=MountainCar-v0 stop.steps=300_000 \
    loop._target_=novelty.CuriousLoop +services.novelty._target_=novelty.Novelty
"""

from collections import Counter

import numpy as np

import asyncrl


class Novelty(asyncrl.Remote):
    """Counts visits to the cells of a grid. A cell's bonus is one over the root of its count."""

    def __init__(self, cell: tuple[float, ...] = (0.1, 0.01)) -> None:
        self.cell = np.array(cell)
        self.visits: Counter[tuple[int, ...]] = Counter()

    @asyncrl.remote(batch=256)  # Each Loop sends one observation, and this sees all that wait.
    def score(self, obs: np.ndarray) -> np.ndarray:
        cells = [tuple(row) for row in np.floor(obs / self.cell).astype(int).tolist()]
        self.visits.update(cells)
        return np.array([self.visits[cell] for cell in cells]) ** -0.5

    # With these two, the counts are saved in checkpoints and come back on `resume`.
    def state_dict(self) -> dict:
        return {"visits": self.visits}

    def load_state_dict(self, state: dict) -> None:
        self.visits = Counter(state["visits"])


class CuriousLoop(asyncrl.Loop):
    def __init__(self, scale: float = 10.0) -> None:  # Set it with loop.scale=5.
        self.scale = scale

    async def run_episode(self) -> None:
        step = await self.reset()
        while not step.done:
            action = await self.agent.act(step)
            step = await self.step(action)
            bonus = await self.services["novelty"].score(step.obs) if self.training else 0.0
            self.log("bonus", bonus)
            await self.agent.observe(action, step._replace(reward=step.reward + self.scale * bonus))

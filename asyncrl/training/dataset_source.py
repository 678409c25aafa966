"""A dataset in place of actors: each round is a fresh sample of the whole of it."""

from typing import Any

from asyncrl import seeds
from asyncrl.config.dataset import read_dataset
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.training.attempt import Attempt

_UPDATES_PER_ROUND = 16


class DatasetSource:
    def __init__(self, attempt: Attempt) -> None:
        plan, algo = attempt.plan, attempt.plan.config.algo
        seed = seeds.derive(plan.config.seed, "dataset", attempt.progress.env_steps)
        whose = plan.spec.model.spaces, plan.spec.source
        self._buffer = read_dataset(algo.dataset, *whose, gamma=algo.gamma, seed=seed)
        self._size = algo.batch_size

    async def wait_for_actors(self) -> None:
        pass

    async def take(self) -> dict[str, Any]:
        batch = self._buffer.sample(_UPDATES_PER_ROUND, self._size)
        nothing: Any = {"episodes": [], "metrics": {}, "actor_seconds": {}}
        return {"batches": {DEFAULT_MODULE: batch}, "env_steps": batch.reward.size} | nothing

    async def advance(self) -> None:
        pass

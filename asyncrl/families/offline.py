"""The family of `OfflineLearner`. It has no actors, and each round is a sample of a dataset."""

from asyncrl import seeds
from asyncrl.config.dataset import read_dataset
from asyncrl.families import source
from asyncrl.families.family import Family
from asyncrl.records import Round

_UPDATES_PER_ROUND = 16


class DatasetSource(source.Source):
    def __init__(self) -> None:
        plan, algo = self._setup.plan, self.algo
        seed = seeds.derive(plan.config.seed, "dataset", self._setup.env_steps)
        self._buffer = read_dataset(
            algo.dataset, self.spaces, plan.spec.source, gamma=algo.gamma, seed=seed
        )

    async def take(self) -> Round:
        batch = self._buffer.sample(_UPDATES_PER_ROUND, self.algo.batch_size)
        return Round(batch, batch.reward.size)


class OfflineFamily(Family):
    """Each round is a fresh sample of the whole of `algo.dataset`."""

    Source = DatasetSource

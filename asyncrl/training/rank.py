"""The part of a learner's rank other than the first."""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

from asyncrl.data import Batch
from asyncrl.families.depot import OUTLINE, Depot
from asyncrl.families.shards import RankOfShards
from asyncrl.families.source import Setup
from asyncrl.learners import LearnerGroup
from asyncrl.replay.fragments import FragmentFormat
from asyncrl.rpc import Handle
from asyncrl.rpc.tasks import until_done
from asyncrl.rpc.worker import Worker


class Rank(Depot, RankOfShards):
    """Its share of a batch comes from actors, or from replay shards, or else from rank 0."""

    def __init__(
        self, setup: Setup, fragments: FragmentFormat, learner: Handle, folder: Path, rank: int
    ) -> None:
        Depot.__init__(self, fragments, learner, OUTLINE)
        RankOfShards.__init__(self, setup.plan, rank)
        self._plan, self._folder = setup.plan, folder

    async def main(self) -> Any:
        torch.set_num_threads(self._plan.threads)
        os.environ.update(self._plan.config.network.environment())
        # It has a thread of its own even inline, because it blocks until rank 0 calls.
        with contextlib.closing(Worker()) as worker:
            following = worker.start(LearnerGroup.follow, self._folder, self._rank, self._shard_of)
            await until_done(following, super().main())

    def _shard_of(self, key: int | list[int]) -> Any:
        """The batches that rank 0 names: by the key of a sample, or by the keys of fragments."""
        if isinstance(key, int):
            return self.samples.pop(key)
        return self._format.join(self._remove(key)).batches if key else dict[str, Batch]()

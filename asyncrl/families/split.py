"""On-policy rounds whose fragments have gone straight to the ranks that train on them."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

import numpy as np

from asyncrl.data import Batch
from asyncrl.families.collector import Collector
from asyncrl.families.source import LoopSource, Setup
from asyncrl.learners.distributed.group import Shards
from asyncrl.records import Round
from asyncrl.replay.fragments import Fragment, FragmentFormat


@dataclass
class SplitRound(Round):
    """Its `batches` are only the share of rank 0. All its other fields are of the whole round."""

    keys: list[list[int]] = field(default_factory=list)
    """For each other rank, the keys of its fragments."""


class SplitCollector(Collector):
    """It has the fragments of rank 0, and outlines of those that other ranks hold."""

    def __init__(self, setup: Setup, fragments: FragmentFormat) -> None:
        super().__init__(setup, fragments)
        self._ranks = setup.plan.config.learners.count

    async def _join(self, fragments: list[Fragment]) -> Round:
        own = [x for x in fragments if not x.label.taker]
        others = [x for x in fragments if x.label.taker]
        joined = [self._format.join(each) for each in (own, others) if each]
        versions = [x.versions for x in joined if x.versions is not None]
        return SplitRound(
            joined[0].batches if own else {},
            sum(x.env_steps for x in joined),
            versions=np.concatenate(versions) if versions else None,
            keys=[
                [x.label.key for x in others if x.label.taker == r] for r in range(1, self._ranks)
            ],
        )


class SplitSource(LoopSource):
    async def updates(self, round: Round) -> AsyncGenerator[Batch | dict[str, Batch], None]:
        assert isinstance(round, SplitRound)
        yield Shards(round.batches, round.keys)

"""Keeps the versions of the weights that actors and model servers may still ask the learner for."""

import asyncio
from typing import NamedTuple

from asyncrl.actors.publication import Listing, Publication, Subscription
from asyncrl.actors.spec import ActorSpec
from asyncrl.data import map_nest
from asyncrl.envs.changes import ChangeLog
from asyncrl.learners import Learner
from asyncrl.models.inference import Weights
from asyncrl.replay.schedule import Schedule
from asyncrl.rpc.codec import lend
from asyncrl.runs import digests
from asyncrl.training.opponents import list_opponents


class Version(NamedTuple):
    weights: dict[str, Weights]
    """By module id."""
    digest: str
    opponents: Listing


def take_version(spec: ActorSpec, learner: Learner) -> Version:
    """Copy the Learner's weights once, so that the event loop copies nothing for those who ask."""
    weights = learner.get_weights()
    lent = {id(x): lend(x) for each in weights.values() for x in each.values()}
    opponents = list_opponents(spec, learner.modules, weights)
    return Version(map_nest(lambda x: lent[id(x)], weights), digests.of(weights), opponents)


class Publisher:
    """It keeps the latest version, and with a schedule also those that Loops have yet to use."""

    def __init__(self, schedule: Schedule | None, changes: ChangeLog) -> None:
        self._schedule, self._changes = schedule, changes
        self._versions: dict[int, Version] = {}
        self._published = asyncio.Event()

    def publish(self, number: int, version: Version) -> None:
        oldest = self._schedule.oldest_in_use(number) if self._schedule else number
        kept = {key: x for key, x in self._versions.items() if key >= oldest}
        self._versions = kept | {number: version}
        self._published.set()
        self._published.clear()

    async def next(self, wanted: Subscription) -> Publication:
        while not (newer := [number for number in self._versions if number > wanted.version]):
            await self._published.wait()
        weights, _, opponents = self._versions[newer[0]]
        names = list(wanted.policies)
        if wanted.opponents is not None:
            names += [
                k for k, (_, digest) in opponents.items() if (k, digest) not in wanted.opponents
            ]
        changes = [] if wanted.changes is None else self._changes[wanted.changes :]
        chosen = {name: weights[name] for name in names}
        return Publication(newer[0], min(self._versions), chosen, opponents, changes)

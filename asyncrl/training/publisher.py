"""Keeps the versions of the weights that actors and model servers may still ask the learner for."""

import asyncio
from typing import NamedTuple

from asyncrl.actors.publication import Listing, Publication, Subscription
from asyncrl.config.plan import Plan
from asyncrl.envs.changes import ChangeLog
from asyncrl.learners import Learner
from asyncrl.models.shared_weights import write_weights
from asyncrl.rpc.shared import SharedFile
from asyncrl.runs import digests
from asyncrl.training.opponents import list_opponents


class Version(NamedTuple):
    number: int
    digest: str
    weights: dict[str, SharedFile]
    """The weights of each policy and opponent, by its id. It is empty if no Loop will use them."""
    opponents: Listing


class Publisher:
    """It keeps the latest version, or with a schedule those that Loops have yet to use."""

    def __init__(self, plan: Plan, first_version: int, changes: ChangeLog) -> None:
        self._plan, self._schedule, self._changes = plan, plan.schedule(first_version), changes
        self._versions: dict[int, Version] = {}
        self._opponents: dict[tuple[str, str], SharedFile] = {}
        """By id and digest. An opponent keeps its file, so no machine is sent it twice."""
        self._published = asyncio.Event()

    def prepare(self, number: int, learner: Learner) -> Version:
        """Hash and copy the Learner's weights. Call this on the Learner's thread."""
        spec, schedule, weights = self._plan.spec, self._schedule, learner._weights_to_read()
        digest = digests.of(weights)
        if not self._plan.has_actors or (schedule and schedule.next_version(number) != number):
            return Version(number, digest, {}, {})
        listing = list_opponents(spec, learner.modules, weights)
        self._opponents = {
            (name, own): self._opponents.get((name, own)) or write_weights(weights[name])
            for name, (_, own) in listing.items()
        }
        files = {name: write_weights(weights[name]) for name in spec.models}
        files |= {name: file for (name, _), file in self._opponents.items()}
        return Version(number, digest, files, listing)

    def publish(self, version: Version) -> None:
        number = version.number
        oldest = self._schedule.oldest_in_use(number) if self._schedule else number
        self._versions = {key: x for key, x in self._versions.items() if key >= oldest}
        if version.weights:
            self._versions[number] = version
            self._published.set()
            self._published.clear()

    async def next(self, wanted: Subscription) -> Publication:
        while not (found := [x for x in self._versions.values() if x.number >= wanted.least]):
            await self._published.wait()
        number, _, weights, opponents = found[0]
        names = list(wanted.policies)
        if wanted.opponents is not None:
            names += [
                k for k, (_, digest) in opponents.items() if (k, digest) not in wanted.opponents
            ]
        changes = [] if wanted.changes is None else self._changes[wanted.changes :]
        chosen = {name: weights[name] for name in names}
        return Publication(number, min(self._versions), chosen, opponents, changes)

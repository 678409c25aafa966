"""The versions of the weights that actors and model servers may still ask for."""

import asyncio
from typing import Any

from asyncrl.actors.opponents import Listing
from asyncrl.data import map_nest
from asyncrl.replay.schedule import Schedule
from asyncrl.rpc.codec import lend

Weights = dict[str, dict[str, Any]]
"""By policy."""


def ready_to_send(weights: Weights) -> Weights:
    """So that the event loop copies nothing for any of those who ask."""
    lent = {id(x): lend(x) for each in weights.values() for x in each.values()}
    return map_nest(lambda x: lent[id(x)], weights)


class Publisher:
    """It keeps the latest, and with a schedule also those that fragments are yet to use."""

    def __init__(self, schedule: Schedule | None) -> None:
        self._schedule = schedule
        self._versions: dict[int, Weights] = {}
        self._listings: dict[int, Listing] = {}
        self._published = asyncio.Event()

    def publish(self, version: int, weights: Weights, opponents: Listing) -> None:
        oldest = self._schedule.oldest_in_use(version) if self._schedule else version
        self._versions = {k: x for k, x in self._versions.items() if k >= oldest}
        self._listings = {k: self._listings[k] for k in self._versions} | {version: opponents}
        self._versions[version] = weights
        self._published.set()
        self._published.clear()

    async def next(self, have: int, policy: str) -> tuple[int, dict[str, Any], int]:
        """The first version after that one, its weights, and the oldest that is still in use."""
        version = await self._after(have)
        return version, self._versions[version][policy], min(self._versions)

    async def opponents(self, have: int, known: list[tuple[str, str]]) -> tuple[Any, ...]:
        """As `next`, with a listing, and the weights of those whose id and digest are not known."""
        version = await self._after(have)
        listing = self._listings[version]
        new = [name for name, (_, digest) in listing.items() if (name, digest) not in known]
        weights = {name: self._versions[version][name] for name in new}
        return version, listing, weights, min(self._versions)

    async def latest(self, have: int) -> int:
        """Once that is after the one that the caller has."""
        await self._after(have)
        return max(self._versions)

    async def _after(self, have: int) -> int:
        while not (newer := [version for version in self._versions if version > have]):
            await self._published.wait()
        return newer[0]

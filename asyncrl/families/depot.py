"""A part that takes fragments in the collector's place, so that no process has to take them all."""

import asyncio
import itertools
from collections.abc import Collection
from typing import NoReturn

from asyncrl.errors import Unavailable
from asyncrl.records import Sender, Shipment
from asyncrl.replay.fragments import Fragment, FragmentFormat
from asyncrl.rpc import Handle, Remote, remote

OUTLINE = ("reward", "terminated", "truncated", "valid", "version", "env")
"""The fields from which the learner counts a round's steps, its lag and its returns."""


class Depot(Remote):
    """A learner's rank or a replay shard. It holds each fragment until the learner calls for it.

    The collector gets only the fragment's label, with a key, and an outline of its steps. It makes
    its rounds of those, as it would of whole fragments.
    """

    def __init__(
        self, fragments: FragmentFormat, learner: Handle, outline: Collection[str] | None
    ) -> None:
        """`outline` has the fields that the collector needs, or is None if it needs them all."""
        self._format, self._learner, self._outline = fragments, learner, outline
        self._fragments: dict[int, Fragment] = {}
        self._keys = itertools.count()
        self._cut_off = asyncio.Event()

    async def main(self) -> NoReturn:
        await self._cut_off.wait()
        raise Unavailable("The link to the learner was lost while it was told of a fragment.")

    @remote
    async def put(self, sender: Sender, shipment: Shipment) -> None:
        labels = [label._replace(key=next(self._keys)) for label in shipment.labels]
        shipment = shipment._replace(labels=labels)
        self._fragments |= {x.label.key: x for x in self._format.unpack(shipment)}
        if self._outline is not None:
            shipment = shipment._replace(steps=self._format.outline(shipment.steps, self._outline))
        try:
            if not await self._learner.collector("put", sender, shipment):
                self._remove([label.key for label in labels])  # The actor has been replaced.
        except Unavailable:
            self._cut_off.set()

    def _remove(self, keys: list[int]) -> list[Fragment]:
        return [self._fragments.pop(key) for key in keys]

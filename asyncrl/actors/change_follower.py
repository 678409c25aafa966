"""An actor's copy of the changes that callbacks have made to the run's envs."""

import asyncio
from typing import NoReturn

from asyncrl.envs.changes import Change, ChangeLog
from asyncrl.rpc import Handle


class ChangeFollower:
    def __init__(self, learner: Handle) -> None:
        self.log, self._learner = ChangeLog(), learner
        self._version = -1
        self._arrived = asyncio.Event()

    async def fetch(self) -> None:
        """Wait for newer weights, and get the changes up to those."""
        self._version, new = await self._learner.env_changes(self._version, len(self.log))
        self.log += map(Change._make, new)
        self._arrived.set()
        self._arrived.clear()

    async def follow(self) -> NoReturn:
        while True:
            await self.fetch()

    async def wait_for(self, version: int) -> None:
        while self._version < version:
            await self._arrived.wait()

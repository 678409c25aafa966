"""Admission in a repeatable run: a Loop starts its next fragment once its weights are here."""

import asyncio
from collections import deque
from typing import Any, NoReturn

from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.actors.rollout_buffer import Lanes
from asyncrl.models.repeatable import Stamp
from asyncrl.replay.schedule import Schedule


class ScheduledSender(FragmentSender):
    def __init__(self, schedule: Schedule, envs: range, *args: Any) -> None:
        """`envs` is as a `LoopRunner` takes it."""
        super().__init__(*args)
        self._schedule, self._width = schedule, envs.step
        self._loops = [env // envs.step for env in envs]
        self._turns = [0] * len(envs)
        self._version = -1
        self._askers: dict[asyncio.Future[int], int] = {}

    def ask(self, lane: Lanes) -> asyncio.Future[int]:
        if self._stopped:
            raise asyncio.CancelledError
        ticket = self._loop.create_future()
        index = lane.start // self._width if isinstance(lane, slice) else lane
        if not self._grant(ticket, index):
            self._askers[ticket] = index
            self._waiting.append(ticket)
        return ticket

    def first_stamp(self, ticket: int) -> Stamp:
        return self._schedule.version(ticket), ticket // self._schedule.loops, 0

    async def _admit(self, on_lease: bool) -> NoReturn:
        # With no lease: nobody else could fill its places.
        await self._source("enter", *self._who)
        self._turns = await self._source("turns", self._loops)
        version = min(self._schedule.version(self._number(i)) for i in range(len(self._loops)))
        while True:
            for follower in self.followers:
                await follower.wait_for(version)
            if self._version < 0:
                self._stopwatch.restart()
            self._version, version = version, version + 1
            self._askers = {x: i for x, i in self._askers.items() if not self._grant(x, i)}
            self._waiting = deque(self._askers)

    def _number(self, index: int) -> int:
        return self._schedule.number(self._loops[index], self._turns[index])

    def _grant(self, ticket: asyncio.Future[int], index: int) -> bool:
        if due := self._schedule.version(number := self._number(index)) <= self._version:
            self._turns[index] += 1
            ticket.set_result(number)
        return due

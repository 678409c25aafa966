"""A repeatable run's queue, in which neither a batch nor its weights depend on what comes first."""

import asyncio
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from asyncrl.replay.fragments import Fragment


class Schedule(NamedTuple):
    """Fragments are numbered. The Loops fill them in turn, and the batches take them in order."""

    loops: int
    per_batch: int
    max_lag: int
    first_version: int

    def number(self, loop: int, turn: int) -> int:
        return turn * self.loops + loop

    def version(self, number: int) -> int:
        """Of the weights that choose all of that fragment's actions."""
        # Batches that are collected side by side share their weights, and so their forward passes.
        together = max(min(-(-self.loops // self.per_batch), self.max_lag), 1)
        last = (number // self.per_batch // together + 1) * together - 1
        return self.first_version + max(last - self.max_lag, 0)

    def oldest_in_use(self, version: int) -> int:
        """While the learner has that one."""
        return self.version((version - self.first_version) * self.per_batch)


class ScheduledQueue:
    """A fragment's ticket is its number. Actors admit themselves, once they have its weights."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._next = schedule, 0
        self._turns = [0] * schedule.loops
        self._ready: dict[int, Fragment] = {}
        self._arrived = asyncio.Event()

    def turns(self, loops: Sequence[int]) -> list[int]:
        """The next of each. An actor that replaces another fills what that one did not."""
        return [self._turns[loop] for loop in loops]

    def put(self, fragments: list[Fragment]) -> None:
        for fragment in fragments:
            turn, loop = divmod(fragment.ticket, self._schedule.loops)
            self._ready[fragment.ticket], self._turns[loop] = fragment, turn + 1
        self._arrived.set()

    def late_loop(self) -> int | None:
        """The first that the next batch lacks, if others have handed in."""
        lacking = (x for x in itertools.count(self._next) if x not in self._ready)
        return next(lacking) % self._schedule.loops if self._ready else None

    async def get(self) -> list[Fragment]:
        numbers = range(self._next, self._next + self._schedule.per_batch)
        for number in numbers:
            while number not in self._ready:
                self._arrived.clear()
                await self._arrived.wait()
        self._next = numbers.stop
        return [self._ready.pop(number) for number in numbers]

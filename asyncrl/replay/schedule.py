"""The admission policy of a repeatable run, where nothing depends on which fragment comes first."""

import asyncio
import itertools
from collections import defaultdict, deque
from typing import NamedTuple

from asyncrl.records import Ticket
from asyncrl.replay.admission import ONE_TAKER, Takers
from asyncrl.replay.fragments import Fragment

_TICKETS_AHEAD = 16
"""A Loop gets so many tickets at a time, so that it seldom waits for the learner's answer."""
_PATIENCE = 30.0


class Schedule(NamedTuple):
    """Fragments are numbered. The Loops fill them in turn, and the batches take them in order."""

    loops: int
    per_batch: int
    max_lag: int
    first_version: int

    @property
    def _together(self) -> int:
        """Batches that are collected side by side share their weights and their forward passes."""
        return max(min(-(-self.loops // self.per_batch), self.max_lag), 1)

    def version(self, number: int) -> int:
        """The version of the weights that choose all the actions of that fragment."""
        together = self._together
        last = (number // self.per_batch // together + 1) * together - 1
        return self.first_version + max(last - self.max_lag, 0)

    def next_version(self, least: int, loops: range | None = None) -> int:
        """The first version, from `least` on, that any of these Loops acts with, or any at all."""
        later = least - self.first_version
        groups = (later + self.max_lag) // self._together if later > 0 else 0
        number = groups * self._together * self.per_batch
        if loops and number % self.loops not in loops:
            number += (loops.start - number) % self.loops
        return self.version(number)

    def oldest_in_use(self, version: int) -> int:
        """The oldest version that a fragment still needs, while the learner has `version`."""
        return self.version((version - self.first_version) * self.per_batch)


class InTurn:
    """Issues tickets at once. A Loop then waits until the weights that its ticket names exist."""

    def __init__(self, schedule: Schedule, envs_per_loop: int, takers: Takers = ONE_TAKER) -> None:
        self._schedule, self._envs_per_loop, self._takers = schedule, envs_per_loop, takers
        self._next = 0
        """The number of the next batch's first fragment."""
        self._turns = [itertools.count() for _ in range(schedule.loops)]
        self._owed: list[set[int]] = [set() for _ in range(schedule.loops)]
        """For each Loop, the turns that have been issued and whose fragments have yet to come."""
        self._again: dict[int, deque[int]] = {}
        """By Loop, the turns that an actor still owed when it went."""
        self._loops_of: defaultdict[str, set[int]] = defaultdict(set)
        self._ready: dict[int, Fragment] = {}
        self._arrived = asyncio.Event()
        self._explained = False

    async def admit(self, loops: list[int], actor: str) -> list[list[Ticket]]:
        self._loops_of[actor].update(loops)
        return [[self._issue(loop) for _ in range(_TICKETS_AHEAD)] for loop in loops]

    def put(self, fragments: list[Fragment], actor: str) -> None:
        for fragment in fragments:
            loop, turn = fragment.label.loop, fragment.label.turn or 0
            self._ready[turn * self._schedule.loops + loop] = fragment
            self._owed[loop].remove(turn)
        self._arrived.set()

    async def get(self) -> list[Fragment]:
        numbers = range(self._next, self._next + self._schedule.per_batch)
        timer = asyncio.get_running_loop().call_later(_PATIENCE, self._explain_wait)
        try:
            for number in numbers:
                while number not in self._ready:
                    self._arrived.clear()
                    await self._arrived.wait()
        finally:
            timer.cancel()
        self._next = numbers.stop
        return [self._ready.pop(number) for number in numbers]

    def advance(self) -> None:
        """The new weights themselves let the Loops go on."""

    def dismiss(self, actor: str) -> None:
        """The actor's replacement will fill the fragments that the actor did not."""
        for loop in self._loops_of.pop(actor, ()):
            self._again[loop] = deque(sorted(self._owed[loop]))

    def _issue(self, loop: int) -> Ticket:
        turn = again.popleft() if (again := self._again.get(loop)) else next(self._turns[loop])
        self._owed[loop].add(turn)
        number = turn * self._schedule.loops + loop
        return Ticket(self._schedule.version(number), turn, self._takers.of(number, loop))

    def _explain_wait(self) -> None:
        if self._ready and not self._explained:
            self._explained = True
            lacking = next(x for x in itertools.count(self._next) if x not in self._ready)
            env = lacking % self._schedule.loops * self._envs_per_loop
            print(
                f"A batch has waited {_PATIENCE:g} s for the Loop of env {env}. "
                "With repeatable=false, other envs may take its place.",
                flush=True,
            )

"""Paces the actors. Their lead is bounded by whom it admits, so no step is ever dropped.

An admission policy issues tickets, and decides which fragments make up each batch:

    tickets = await admission.admit(loops, actor)   # an actor, before its Loops start fragments
    admission.put(fragments, actor)                 # the actor again, once they are full
    fragments = await admission.get()               # the learner
    admission.advance()                             # once the new weights are published

Batch number `b` is trained from the weights of version `b`, and gives version `b + 1`.
`FirstCome` and `Unpaced` are here. `InTurn`, the policy of repeatable runs, is in schedule.py.
"""

import asyncio
import itertools
from collections import Counter, defaultdict, deque
from typing import NamedTuple, Protocol

from asyncrl.records import Ticket
from asyncrl.replay.fragments import Fragment

_TICKETS_AHEAD = 8
"""An unpaced Loop gets so many at a time. Its actor then also fetches the newest weights."""


class Admission(Protocol):
    async def admit(self, loops: list[int], actor: str) -> list[list[Ticket]]:
        """Wait until some of these Loops may start. Each of the first few gets its next tickets."""

    def put(self, fragments: list[Fragment], actor: str) -> None: ...

    async def get(self) -> list[Fragment]:
        """Wait for the fragments of the next batch."""

    def advance(self) -> None: ...

    def dismiss(self, actor: str) -> None:
        """Take back the tickets of an actor that has gone. A waiting `admit` of its gets none."""


class Takers(NamedTuple):
    """Says which of the learner's ranks, or which shard of replay, takes each fragment."""

    parts: int
    period: int
    """Each taker gets an equal run out of so many fragments, or out of so many Loops."""
    by_loop: bool = False

    def of(self, number: int, loop: int) -> int:
        """The taker of a fragment, given its number among the run's tickets and its Loop."""
        return (loop if self.by_loop else number) % self.period * self.parts // self.period


ONE_TAKER = Takers(1, 1)


class _Request(NamedTuple):
    loops: list[int]
    actor: str
    grant: asyncio.Future[list[list[Ticket]]]


class FirstCome:
    """Any Loop may take a free place, and a batch is made of the oldest fragments that are ready.

    A fragment whose ticket has version `k` is due in batch `k + max_lag` at the latest. So no more
    are admitted than those batches can hold, and a batch waits if going ahead would leave too many
    due. Unless the policy is `patient`, a batch does not wait, and only the lead is bounded.
    """

    _tickets_each = 1

    def __init__(
        self,
        per_batch: int,
        max_lag: int,
        version: int = 0,
        patient: bool = True,
        takers: Takers = ONE_TAKER,
    ) -> None:
        self._takers, self._numbers = takers, itertools.count()
        self.version = self._batch_number = version
        self._per_batch, self._max_lag, self._patient = per_batch, max_lag, patient
        self._places = per_batch * (max_lag + 1)
        self._untrained: Counter[int] = Counter()
        """By version, the tickets whose fragments have not been in a batch."""
        self._out: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """By actor and version, the tickets whose fragments have yet to come."""
        self._ready: list[Fragment] = []
        self._requests: deque[_Request] = deque()
        self._arrived = asyncio.Event()

    async def admit(self, loops: list[int], actor: str) -> list[list[Ticket]]:
        grant = asyncio.get_running_loop().create_future()
        self._requests.append(_Request(loops, actor, grant))
        self._grant()
        return await grant

    def put(self, fragments: list[Fragment], actor: str) -> None:
        self._out[actor] -= _by_version(fragments)
        self._ready += fragments
        self._arrived.set()

    async def get(self) -> list[Fragment]:
        while not (batch := self._choose()):
            self._arrived.clear()
            await self._arrived.wait()
        del self._ready[: len(batch)]
        self._untrained -= _by_version(batch)
        self._batch_number += 1
        return batch

    def advance(self) -> None:
        self.version += 1
        self._places += self._per_batch
        self._grant()

    def dismiss(self, actor: str) -> None:
        for request in self._requests:
            if request.actor == actor and not request.grant.done():
                request.grant.set_result([])
        out = self._out.pop(actor, Counter())
        self._untrained -= out
        self._places += out.total()
        self._grant()
        self._arrived.set()

    def _choose(self) -> list[Fragment] | None:
        if len(self._ready) < self._per_batch:
            return None
        self._ready.sort(key=lambda fragment: fragment.label.version)
        batch = self._ready[: self._per_batch]
        left, due = self._untrained - _by_version(batch), 0
        for version in sorted(left) if self._patient else ():
            due += left[version]
            if due > (version + self._max_lag - self._batch_number) * self._per_batch:
                return None
        return batch

    def _grant(self) -> None:
        """Share the free places evenly. An actor that gets too few asks again, at the back."""
        while self._places and self._requests:
            share = -(-self._places // len(self._requests))
            loops, actor, grant = self._requests.popleft()
            if not grant.done():
                each = max(min(self._tickets_each, share // len(loops)), 1)
                loops = loops[: share // each]
                self._places -= (count := each * len(loops))
                self._untrained[self.version] += count
                self._out[actor][self.version] += count
                takers = (self._takers.of(next(self._numbers), loop) for loop in loops)
                grant.set_result([[Ticket(self.version, None, taker)] * each for taker in takers])


class Unpaced(FirstCome):
    """After `let_go`, neither side waits: a batch is whichever fragments have come, if any."""

    _most: int | None = None

    def let_go(self, most: int, loops: int) -> None:
        """Loops then wait only while `most` fragments have tickets and have yet to be taken."""
        self._tickets_each = max(min(most // (4 * loops), _TICKETS_AHEAD), 1)
        self._most = max(most, self._per_batch * (self._max_lag + 1))

    async def get(self) -> list[Fragment]:
        if self._most is None:
            return await super().get()
        batch, self._ready = sorted(self._ready, key=lambda x: x.label.version), []
        self._untrained -= _by_version(batch)
        self._places = self._most - self._untrained.total()
        self._grant()
        return batch

    def advance(self) -> None:
        if self._most is None:
            super().advance()
        else:
            self.version += 1


def _by_version(fragments: list[Fragment]) -> Counter[int]:
    return Counter(fragment.label.version for fragment in fragments)

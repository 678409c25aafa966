"""The queue that paces actors: it bounds their lead by admission, and never drops a step."""

import asyncio
from collections import Counter, defaultdict, deque

from asyncrl.replay.fragments import Fragment


class FragmentQueue:
    """Batch number `b` is trained from the weights of version `b`, and gives version `b + 1`.

        version, count = await queue.admit(wanted)    # an actor, before Loops start fragments
        queue.put(fragments)                          # each with `version` as its ticket
        fragments = await queue.get()                 # the learner
        queue.advance()                               # once the new weights can be fetched

    A fragment with ticket `k` is due in batch `k + max_lag` at the latest. So no more are admitted
    than those batches can hold, and a batch waits if going ahead would leave too many due. Unless
    the queue is `patient`, it does not wait, and only the actors' lead is bounded.
    """

    def __init__(self, per_batch: int, max_lag: int, version: int = 0, patient: bool = True):
        self.version = self._batch_number = version
        self._per_batch, self._max_lag, self._patient = per_batch, max_lag, patient
        self._places = per_batch * (max_lag + 1)
        self._untrained: Counter[int] = Counter()
        self._out: defaultdict[str, Counter[int]] = defaultdict(Counter)
        """By actor, the tickets whose fragments are yet to come."""
        self._ready: list[Fragment] = []
        self._askers: deque[tuple[int, str, asyncio.Future[tuple[int, int]]]] = deque()
        self._arrived = asyncio.Event()

    async def admit(self, wanted: int, actor: str = "") -> tuple[int, int]:
        """Wait for at least one place. Gives the ticket, and how many fragments may start."""
        grant = asyncio.get_running_loop().create_future()
        self._askers.append((wanted, actor, grant))
        self._grant()
        return await grant

    def put(self, fragments: list[Fragment], actor: str = "") -> None:
        self._out[actor] -= Counter(fragment.ticket for fragment in fragments)
        self._ready += fragments
        self._arrived.set()

    def dismiss(self, actor: str) -> None:
        """Free the places of an actor that has gone. If it is waiting for more, it gets none."""
        for _, asker, grant in self._askers:
            if asker == actor and not grant.done():
                grant.set_result((self.version, 0))
        out = self._out.pop(actor, Counter())
        self._untrained -= out
        self._places += out.total()
        self._grant()
        self._arrived.set()

    async def get(self) -> list[Fragment]:
        while not (batch := self._choose()):
            self._arrived.clear()
            await self._arrived.wait()
        del self._ready[: len(batch)]
        self._untrained -= Counter(fragment.ticket for fragment in batch)
        self._batch_number += 1
        return batch

    def advance(self) -> None:
        self.version += 1
        self._places += self._per_batch
        self._grant()

    def _choose(self) -> list[Fragment] | None:
        if len(self._ready) < self._per_batch:
            return None
        self._ready.sort(key=lambda fragment: fragment.ticket)
        batch = self._ready[: self._per_batch]
        left = self._untrained - Counter(fragment.ticket for fragment in batch)
        due = 0
        for ticket in sorted(left) if self._patient else ():
            due += left[ticket]
            if due > (ticket + self._max_lag - self._batch_number) * self._per_batch:
                return None
        return batch

    def _grant(self) -> None:
        """Share the free places evenly. Whoever gets too few asks again, at the back."""
        while self._places and self._askers:
            share = -(-self._places // len(self._askers))
            wanted, actor, grant = self._askers.popleft()
            if not grant.done():
                count = min(wanted, share)
                self._places -= count
                self._untrained[self.version] += count
                self._out[actor][self.version] += count
                grant.set_result((self.version, count))

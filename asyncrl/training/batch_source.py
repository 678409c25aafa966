"""Where actors hand in fragments, and the learner takes batches."""

import asyncio
from typing import Any, NoReturn

from asyncrl.data import Batch
from asyncrl.launch.launcher import silence_limit
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.replay import fragments, ragged
from asyncrl.replay.queue import FragmentQueue
from asyncrl.replay.schedule import ScheduledQueue
from asyncrl.rpc import Handle, Remote, remote
from asyncrl.rpc.tasks import persistently
from asyncrl.tally import Tally
from asyncrl.training.attempt import Attempt

_PATIENCE = 30.0
_LEASE_SECONDS = 10.0
_SECONDS_PER_RENEWAL = 0.5


async def keep_leases(source: Handle, actors: list[str]) -> NoReturn:
    """In a process of its own, so that no slow env can make its machine seem dead."""
    while True:
        await persistently(source.source, "stay", actors)
        await asyncio.sleep(_SECONDS_PER_RENEWAL)


class BatchSource(Remote):
    """The learner calls `take` for each round of steps, and `advance` once it has trained on it."""

    def __init__(self, attempt: Attempt) -> None:
        plan, progress = attempt.plan, attempt.progress
        self._lease = min(silence_limit(plan.spec.timeout) or _LEASE_SECONDS, _LEASE_SECONDS)
        self._members: dict[str, str] = {}
        """The token of the process that is now each actor. Any other has been replaced."""
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        patient = plan.config.algo.max_lag is not None
        self._queue = FragmentQueue(plan.fragments_per_batch, plan.lead, progress.version, patient)
        self._scheduled = attempt.schedule and ScheduledQueue(attempt.schedule)
        """In a repeatable run it takes the place of the queue."""
        self._ragged = bool(plan.spec.source.agents)
        self._loops, self._width = plan.env_count // plan.width, plan.width
        self._explained = False
        self._tally = Tally()
        self._actor_seconds: dict[str, dict[str, float]] = {}
        self._started = asyncio.Event()

    @remote
    async def source(self, method: str, *args: Any) -> Any:
        """Actors call the methods below so, here or in the learner."""
        if method not in ("enter", "stay", "leave", "admit", "turns", "put"):
            raise ValueError(f"{method} is not for actors to call.")
        return await getattr(self, method)(*args)

    async def enter(self, actor: str, token: str, on_lease: bool = False) -> None:
        await self.leave(actor, self._members.get(actor, ""))
        self._members[actor] = token
        if on_lease:
            self._renew(actor)

    async def stay(self, actors: list[str]) -> None:
        """Another machine calls this often, for its actors. Nobody else would hear of its death."""
        for actor in self._expiries.keys() & actors:
            self._renew(actor)

    async def leave(self, actor: str, token: str) -> None:
        if self._members.get(actor) == token:
            self._dismiss(actor)

    async def admit(self, wanted: int, actor: str, token: str) -> tuple[int, int]:
        """No places means that the caller has been given up for dead."""
        self._started.set()
        member = self._members.get(actor) == token
        return await self._queue.admit(wanted, actor) if member else (0, 0)

    async def turns(self, loops: list[int]) -> list[int]:
        assert self._scheduled
        self._started.set()
        return self._scheduled.turns(loops)

    async def put(
        self, steps: Any, labels: Any, metrics: Any, seconds: Any, actor: str, token: str
    ) -> None:
        if self._members.get(actor) != token:
            return
        shipment = self._unpack(steps, labels)
        if self._scheduled:
            self._scheduled.put(shipment)
        else:
            await self._keep(shipment)
            self._queue.put(shipment, actor)
        self._tally.merge(metrics, "loop/")
        self._actor_seconds[actor] = seconds

    @remote
    async def wait_for_actors(self) -> None:
        await self._started.wait()

    @remote
    async def take(self) -> dict[str, Any]:
        taken = await (self._in_order(self._scheduled) if self._scheduled else self._queue.get())
        batches, count = self._join(taken)
        return {
            "batches": batches,
            "env_steps": count,
            "episodes": [episode for fragment in taken for episode in fragment.episodes],
            "metrics": self._tally.take(),
            "actor_seconds": self._actor_seconds,
        }

    @remote
    async def advance(self) -> None:
        self._queue.advance()

    def _unpack(self, steps: Any, labels: Any) -> list[fragments.Fragment]:
        if not self._ragged:
            return fragments.unpack(steps, labels)
        pairs = zip(labels, steps, strict=True)
        return [fragments.Fragment(a, b, x, range(0), env_steps=n) for (a, b), (n, x) in pairs]

    def _join(self, taken: list[fragments.Fragment]) -> tuple[dict[str, Batch], int]:
        """A batch by policy, and the env steps in them."""
        if self._ragged:
            return ragged.join([x.steps for x in taken]), sum(x.env_steps for x in taken)
        batch = fragments.join(taken)
        return {DEFAULT_MODULE: batch}, fragments.count_steps(batch)

    async def _in_order(self, queue: ScheduledQueue) -> list[fragments.Fragment]:
        def explain() -> None:
            if (loop := queue.late_loop()) is not None and not self._explained:
                self._explained = True
                print(
                    f"A batch has waited {_PATIENCE:g} s for the Loop of env {loop * self._width}. "
                    "With repeatable=false, other envs may take its place.",
                    flush=True,
                )

        timer = asyncio.get_running_loop().call_later(_PATIENCE, explain)
        try:
            taken = await queue.get()
        finally:
            timer.cancel()
        for start in range(0, len(taken), self._loops):
            await self._keep(taken[start : start + self._loops])  # No env is there twice.
        return taken

    async def _keep(self, shipment: list[fragments.Fragment]) -> None:
        pass

    def _renew(self, actor: str) -> None:
        if expiry := self._expiries.get(actor):
            expiry.cancel()
        loop = asyncio.get_running_loop()
        self._expiries[actor] = loop.call_later(self._lease, self._expire, actor)

    def _expire(self, actor: str) -> None:
        def unless_renewed(expiry: asyncio.TimerHandle = self._expiries[actor]) -> None:
            if self._expiries.get(actor) is expiry:
                print(f"{actor} has gone silent, so the run goes on without it.", flush=True)
                self._dismiss(actor)

        # This process may have been the slow one, with the actor's calls still unread.
        asyncio.get_running_loop().call_later(1, unless_renewed)

    def _dismiss(self, actor: str) -> None:
        del self._members[actor]
        if expiry := self._expiries.pop(actor, None):
            expiry.cancel()
        self._queue.dismiss(actor)

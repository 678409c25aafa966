"""Where actors get their tickets and hand in fragments, and where the learner takes its rounds."""

import asyncio
import time
from typing import Any, NoReturn

from asyncrl.config.plan import Plan
from asyncrl.families.source import Setup
from asyncrl.launch.launcher import silence_limit
from asyncrl.records import Round, Seconds, Sender, Shipment, Ticket
from asyncrl.replay.admission import Admission, FirstCome, Unpaced
from asyncrl.replay.fragments import Fragment, FragmentFormat
from asyncrl.replay.schedule import InTurn
from asyncrl.rpc import Handle, Remote, meter, remote
from asyncrl.rpc.tasks import persistently
from asyncrl.tally import Tally

_LEASE_SECONDS = 10.0
_SECONDS_PER_RENEWAL = 0.5


class Collector(Remote):
    """It lives in the learner's process, or is a part of its own as the replay server.

    An actor on another machine has a lease. If that is not renewed, others get its tickets.
    """

    def __init__(self, setup: Setup, fragments: FragmentFormat) -> None:
        plan, self._format = setup.plan, fragments
        self._admission = _admission_for(plan, setup.version)
        self._loops = None if plan.unrepeatable else plan.loops
        self._lease = min(silence_limit(plan.spec.timeout) or _LEASE_SECONDS, _LEASE_SECONDS)
        self._members: dict[str, Sender] = {}
        """The process that is now each actor. Any other has been replaced."""
        self._renewed: dict[str, float] = {}
        """When each lease was last renewed."""
        self._tally, self._counts = Tally(), meter.current().counts
        self._actor_seconds: dict[str, Seconds] = {}
        self._started = asyncio.Event()

    @remote
    async def collector(self, method: str, *args: Any) -> Any:
        """Actors call the next five methods through this. `Trainer.collector` forwards here."""
        if method not in ("enter", "stay", "leave", "admit", "put"):
            raise ValueError(f"{method} is not for actors to call.")
        return await getattr(self, method)(*args)

    async def enter(self, sender: Sender, on_lease: bool = False) -> None:
        if sender.actor in self._members:
            self._dismiss(sender.actor)
        self._members[sender.actor] = sender
        if on_lease:
            self._renewed[sender.actor] = time.monotonic()
            self._watch_lease(sender)

    async def stay(self, actors: list[str]) -> None:
        self._renewed |= dict.fromkeys(self._renewed.keys() & actors, time.monotonic())

    async def leave(self, sender: Sender) -> None:
        if self._members.get(sender.actor) == sender:
            self._dismiss(sender.actor)

    async def admit(self, sender: Sender, loops: list[int]) -> list[list[Ticket]]:
        """An actor that has been given up for dead gets no tickets."""
        self._started.set()
        is_member = self._members.get(sender.actor) == sender
        return await self._admission.admit(loops, sender.actor) if is_member else []

    async def put(self, sender: Sender, shipment: Shipment) -> bool:
        """False means that the fragments are refused, because others now have their tickets."""
        if self._members.get(sender.actor) != sender:
            return False
        fragments = self._format.unpack(shipment)
        self._admission.put(fragments, sender.actor)
        self._counts["fragments"] += len(fragments)
        self._tally.merge(shipment.metrics, "loop/")
        self._actor_seconds[sender.actor] = shipment.seconds
        if not self._loops:
            await self._keep(fragments)
        return True

    @remote
    async def wait_for_start(self) -> None:
        await self._started.wait()

    @remote
    async def take(self) -> Round:
        fragments = await self._admission.get()
        self._counts["fragments"] -= len(fragments)
        # A repeatable run keeps fragments only now, in order, and with no env twice in one call.
        if loops := self._loops:
            for start in range(0, len(fragments), loops):
                await self._keep(fragments[start : start + loops])
        taken = await self._join(fragments) if fragments else Round({}, 0)
        taken.episodes = [episode for x in fragments for episode in x.label.episodes]
        taken.metrics, taken.actor_seconds = self._tally.take(), self._actor_seconds
        self._show(fragments, taken)
        return taken

    @remote
    async def advance(self) -> None:
        self._admission.advance()

    @remote
    async def let_go(self, most: int, loops: int) -> None:
        """End the pacing of a run that has no ratio of updates to steps."""
        assert isinstance(self._admission, Unpaced)
        self._admission.let_go(most, loops)

    async def _join(self, fragments: list[Fragment]) -> Round:
        return self._format.join(fragments)

    async def _keep(self, fragments: list[Fragment]) -> None:
        """A subclass with replay stores the fragments here."""

    def _show(self, fragments: list[Fragment], taken: Round) -> None:
        """A subclass may look at a round here, or trim it."""

    def _watch_lease(self, sender: Sender, was_overdue: bool = False) -> None:
        if self._members.get(sender.actor) != sender:
            return
        left = self._renewed[sender.actor] + self._lease - time.monotonic()
        if left > 0:
            asyncio.get_running_loop().call_later(left, self._watch_lease, sender)
        elif not was_overdue:
            # This process may have been the slow one, with the actor's calls still unread.
            asyncio.get_running_loop().call_later(1, self._watch_lease, sender, True)
        else:
            print(f"{sender.actor} has gone silent, so the run goes on without it.", flush=True)
            self._dismiss(sender.actor)

    def _dismiss(self, actor: str) -> None:
        del self._members[actor]
        self._renewed.pop(actor, None)
        self._admission.dismiss(actor)


def _admission_for(plan: Plan, version: int) -> Admission:
    if schedule := plan.schedule(version):
        return InTurn(schedule, plan.width, plan.takers)
    kind = FirstCome if plan.is_paced else Unpaced
    return kind(plan.fragments_per_batch, plan.lead, version, plan.spec.bounds_lag, plan.takers)


class LeaseKeeper(Remote):
    """Renews the leases of one machine's actors. As a part, no slow env can hold it up."""

    def __init__(self, host: Handle, actors: list[str]) -> None:
        self._host, self._actors = host, actors

    async def main(self) -> NoReturn:
        while True:
            await persistently(self._host.collector, "stay", self._actors)
            await asyncio.sleep(_SECONDS_PER_RENEWAL)

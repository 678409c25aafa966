"""An actor's dealings with the run's `Collector`: it gets tickets, and sends full fragments."""

import asyncio
import contextlib
import functools
import uuid
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, NoReturn

from asyncrl.actors.inference_client import InferenceClient
from asyncrl.actors.rollout_buffer import RolloutBuffer
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.data import map_nest
from asyncrl.errors import Unavailable
from asyncrl.records import Label, Sender, Shipment, Ticket
from asyncrl.rpc import Handle
from asyncrl.rpc.codec import lend
from asyncrl.rpc.tasks import together
from asyncrl.tally import Tally

_FEW_TICKETS = 4
"""A Loop with only so many spare tickets left asks for more, so that it need not wait."""
_DISMISSED = "The learner had heard nothing from this actor, and has given its places to others."


class FragmentSender:
    """Whatever the Loops ask for or finish in one pass of the event loop goes in one message."""

    depots: Mapping[int, Handle] = {}
    """By a ticket's `taker`, the parts that take fragments. Any other goes to the collector."""
    is_paced = True
    """If false, a Loop starts with the weights that are here, while newer ones are fetched."""

    def __init__(
        self,
        name: str,
        host: Handle,
        buffers: Mapping[str, RolloutBuffer],
        clients: Mapping[str, InferenceClient],
        tally: Tally,
        stopwatch: Stopwatch,
    ) -> None:
        """`host` is the part that has the collector. Each trained policy has a buffer."""
        self.buffers, self._first = dict(buffers), next(iter(buffers.values()))
        self._who = Sender(name, uuid.uuid4().hex)
        self._collector, self._clients = host.collector, clients
        self._tally, self._stopwatch = tally, stopwatch
        for policy, buffer in buffers.items():
            clients[policy].record = functools.partial(self._record, buffer)
        self._loop = asyncio.get_running_loop()
        self._version = self._newest = -1
        """The version that the actor has, and the newest that a Loop's ticket has named."""
        self._lacking = asyncio.Event()
        self._in_use: defaultdict[int, deque[Ticket]] = defaultdict(deque)
        """By Loop, the tickets whose fragments have yet to be shipped."""
        self._spare: defaultdict[int, deque[Ticket]] = defaultdict(deque)
        """By Loop, the tickets that were issued ahead of time."""
        self._unissued: deque[tuple[int, asyncio.Future[Ticket] | None]] = deque()
        """The Loops that need tickets from the collector, each with any future that it awaits."""
        self._early: list[tuple[Ticket, asyncio.Future[Ticket]]] = []
        """The tickets whose version has yet to arrive."""
        self._asked = asyncio.Event()
        self._started = self._stopped = False
        self._full: dict[int, tuple[list[Any], list[Label]]] = {}
        """By taker, the contents and the labels of the fragments that go in the next message."""
        self._failure: asyncio.Future[NoReturn] = self._loop.create_future()

    async def run(self, on_lease: bool) -> None:
        """If the actor is `on_lease`, it loses its tickets when its machine goes silent."""
        try:
            await together(self._admit(on_lease), self._failure)
        except asyncio.CancelledError:
            if on_lease:
                with contextlib.suppress(Unavailable, TimeoutError):
                    await asyncio.wait_for(self._collector("leave", self._who), 1)
            raise
        finally:
            # A Loop can miss its own cancellation: Python 3.11's `wait_for` swallows some.
            self._stopped = True
            for _, future in (*self._unissued, *self._early):
                if future:
                    future.cancel()

    def ask(self, loop: int) -> asyncio.Future[Ticket]:
        """The ticket for that Loop's next fragment, once it is issued and its weights are here."""
        if self._stopped:
            raise asyncio.CancelledError
        future = self._loop.create_future()
        if spare := self._spare[loop]:
            self._use_spare(loop, future)
            if len(spare) == _FEW_TICKETS:
                self._request(loop, None)
        else:
            self._request(loop, future)
        return future

    async def wait(self, ticket: asyncio.Future[Ticket]) -> Ticket:
        self._stopwatch.wait("waiting")
        try:
            # A ticket that has been issued must be used, so it outlasts a cancelled `act`.
            return await asyncio.shield(ticket)
        finally:
            self._stopwatch.wait("waiting", -1)

    async def lacking_version(self) -> int:
        """Wait until a Loop's ticket names a version that the actor lacks."""
        while self._newest <= self._version:
            self._lacking.clear()
            await self._lacking.wait()
        return self._newest

    def reach(self, version: int) -> None:
        """The actor now has all that was published with that version."""
        self._version, early, self._early = version, self._early, []
        for ticket, future in () if self._stopped else early:
            self._release(ticket, future)

    def ship(self, contents: Sequence[Any], label: Label) -> None:
        """Send a full fragment soon. The buffer's `remove` makes its steps from `contents`."""
        if not self._full:
            self._loop.call_soon(self._send)
        version, turn, taker = self._in_use[label.loop].popleft()
        all_contents, labels = self._full.setdefault(taker, ([], []))
        all_contents += contents
        version = label.version if self.is_paced else version
        labels.append(Label(label.loop, version, label.episodes, turn, taker))

    def _request(self, loop: int, future: asyncio.Future[Ticket] | None) -> None:
        self._unissued.append((loop, future))
        self._asked.set()

    def _use_spare(self, loop: int, future: asyncio.Future[Ticket]) -> None:
        self._in_use[loop].append(ticket := self._spare[loop].popleft())
        if (newest := (self._spare[loop] or [ticket])[-1].version) > self._newest:
            self._newest = newest
            self._lacking.set()
        self._release(ticket if self.is_paced else ticket._replace(version=self._version), future)

    def _release(self, ticket: Ticket, future: asyncio.Future[Ticket]) -> None:
        if ticket.version > self._version:
            self._early.append((ticket, future))
            return
        if not self._started:
            self._started = True
            self._stopwatch.restart()
        future.set_result(ticket)

    def _record(self, buffer: RolloutBuffer, *forward_pass: Any) -> None:
        self._send()  # First, because an env's next fragment overwrites its last.
        buffer.record(*forward_pass)

    async def _admit(self, on_lease: bool) -> NoReturn:
        await self._collector("enter", self._who, on_lease)
        while True:
            await self._asked.wait()
            loops = [loop for loop, _ in self._unissued]
            if not (issued := await self._collector("admit", self._who, loops)):
                raise Unavailable(_DISMISSED)
            for tickets in issued:
                loop, future = self._unissued.popleft()
                self._spare[loop] += tickets
                if future:
                    self._use_spare(loop, future)
            if not self._unissued:
                self._asked.clear()

    def _send(self) -> None:
        if not self._full:
            return
        began, full, self._full = perf_counter(), self._full, {}
        try:
            seconds = self._stopwatch.read()
            seconds["compiling"] = sum(x.compile_seconds for x in self._clients.values())
            seconds["inference"] = max(seconds.get("inference", 0) - seconds["compiling"], 0)
            for taker, (contents, labels) in full.items():
                steps = map_nest(lend, self._first.remove(contents))
                arguments = self._who, Shipment(steps, labels, self._tally.take(), seconds)
                # Admission bounds these calls, so nothing need wait for their answers.
                if depot := self.depots.get(taker):
                    reply = depot.put.start(*arguments)
                else:
                    reply = self._collector.start("put", *arguments)
                reply.add_done_callback(self._on_reply)
        except Exception as error:
            self._fail(error)
        self._stopwatch.seconds["rpc"] += perf_counter() - began

    def _on_reply(self, reply: asyncio.Future[None]) -> None:
        if not reply.cancelled() and (error := reply.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)

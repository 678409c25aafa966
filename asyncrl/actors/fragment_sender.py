"""An actor's dealings with the learner's queue: admission for its Loops, and their fragments."""

import asyncio
import contextlib
import functools
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, NoReturn

from asyncrl.actors.inference_client import InferenceClient
from asyncrl.actors.rollout_buffer import Lanes, RolloutBuffer
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.data import map_nest
from asyncrl.errors import Unavailable
from asyncrl.models.repeatable import Stamp
from asyncrl.replay.fragments import Episode
from asyncrl.rpc import Handle
from asyncrl.rpc.codec import lend
from asyncrl.rpc.tasks import together
from asyncrl.tally import Tally

_DISMISSED = "The learner had heard nothing from this actor, and has given its places to others."


class FragmentSender:
    """Whatever Loops ask for in one pass of the event loop goes in one message."""

    def __init__(
        self,
        name: str,
        source: Handle,
        buffers: Mapping[str, RolloutBuffer],
        clients: dict[str, InferenceClient],
        tally: Tally,
        stopwatch: Stopwatch,
    ) -> None:
        """There is a buffer for each policy that is trained."""
        self.buffers, self._first = dict(buffers), next(iter(buffers.values()))
        self.rollout: int = self._first.rollout
        self._who = name, uuid.uuid4().hex
        self._source, self._clients = source.source, clients
        self.followers: list[Any] = list(clients.values())
        """What must have a version's weights before a fragment starts with that ticket."""
        self._tally, self._stopwatch = tally, stopwatch
        for policy, buffer in buffers.items():
            clients[policy].record = functools.partial(self._record, buffer)
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[asyncio.Future[int]] = deque()
        self._asked = asyncio.Event()
        self._stopped = False
        self._lanes: list[Any] = []
        self._labels: list[tuple[int, list[Episode]]] = []
        self._failure: asyncio.Future[NoReturn] = self._loop.create_future()

    async def run(self, on_lease: bool) -> None:
        """`on_lease`, the learner frees this actor's places if its machine goes silent."""
        try:
            await together(self._admit(on_lease), self._failure)
        except asyncio.CancelledError:
            if on_lease:
                with contextlib.suppress(Unavailable, TimeoutError):
                    await asyncio.wait_for(self._source("leave", *self._who), 1)
            raise
        finally:
            # A Loop can miss its own cancellation: Python 3.11's `wait_for` swallows some.
            self._stopped = True
            for ticket in self._waiting:
                ticket.cancel()

    def ask(self, lane: Lanes) -> asyncio.Future[int]:
        """The ticket for one more fragment, once that can be trained on in time."""
        if self._stopped:
            raise asyncio.CancelledError
        self._waiting.append(self._loop.create_future())
        self._asked.set()
        return self._waiting[-1]

    def first_stamp(self, ticket: int) -> Stamp | None:
        return None

    async def wait(self, ticket: asyncio.Future[int]) -> int:
        self._stopwatch.wait("waiting")
        try:
            # A place that has been granted must be filled, so it outlasts a cancelled `act`.
            return await asyncio.shield(ticket)
        finally:
            self._stopwatch.wait("waiting", -1)

    def ship(self, lanes: Sequence[Any], ticket: int, episodes: list[Episode]) -> None:
        """Send a full fragment, with the others of this pass."""
        if not self._lanes:
            self._loop.call_soon(self._send)
        self._lanes += lanes
        self._labels.append((ticket, episodes))

    def _record(self, buffer: RolloutBuffer, *forward_pass: Any) -> None:
        self._send()  # First, because a lane's next fragment overwrites its last.
        buffer.record(*forward_pass)

    async def _admit(self, on_lease: bool) -> NoReturn:
        await self._source("enter", *self._who, on_lease)
        started = False
        while True:
            await self._asked.wait()
            ticket, count = await self._source("admit", len(self._waiting), *self._who)
            if not count:
                raise Unavailable(_DISMISSED)
            for follower in self.followers:
                await follower.wait_for(ticket)
            if not started:
                started = True
                self._stopwatch.restart()
            for _ in range(count):
                self._waiting.popleft().set_result(ticket)
            if not self._waiting:
                self._asked.clear()

    def _send(self) -> None:
        if not self._lanes:
            return
        began = perf_counter()
        lanes, labels, self._lanes, self._labels = self._lanes, self._labels, [], []
        try:
            steps, seconds = self._first.remove(lanes), self._stopwatch.read()
            seconds["compiling"] = sum(x.compile_seconds for x in self._clients.values())
            seconds["inference"] = max(seconds.get("inference", 0) - seconds["compiling"], 0)
            # Admission bounds these calls, so nothing need wait for their answers.
            self._source.start(
                "put", map_nest(lend, steps), labels, self._tally.take(), seconds, *self._who
            ).add_done_callback(self._on_reply)
        except Exception as error:
            self._fail(error)
        self._stopwatch.seconds["rpc"] += perf_counter() - began

    def _on_reply(self, reply: asyncio.Future[None]) -> None:
        if not reply.cancelled() and (error := reply.exception()):
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)

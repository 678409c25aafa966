"""What every agent in an actor does: it holds a ticket for each fragment, and asks the model.

The subclasses in single_env.py, vector_env.py, multi_agent_env.py and text_agent.py add `_act` and
`observe`. A Loop sees them through the `Agent` protocol.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray  # Read at every step, and numpy's attributes are slow to look up.

from asyncrl.actors.call_order import CallOrder
from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.actors.inference_client import InferenceClient
from asyncrl.actors.spec import ActorSpec
from asyncrl.data import Nest, leaves
from asyncrl.errors import suggest
from asyncrl.models.inference import Moment
from asyncrl.records import Episode, Label, Ticket


class Place(NamedTuple):
    """Where a Loop is in its run and in its process."""

    loop: int
    """The Loop's number in the run."""
    envs: int | range
    """The number in the run of its env, or the numbers of a VectorLoop's envs."""
    slot: Any
    """The index of its env in the process's arrays: an int, or a slice for a VectorLoop."""


class AgentCore(CallOrder):
    """With no `sender`, as in evaluation, it needs no tickets and stores nothing."""

    def __init__(
        self,
        spec: ActorSpec,
        clients: Mapping[str, InferenceClient],
        place: Place,
        sender: FragmentSender | None,
    ) -> None:
        super().__init__(spec, training=bool(sender))
        self.issued: Any = None
        """The latest action, in a form that the Loop cannot change."""
        self.episodes: list[Episode] = []
        """The episodes that have ended and have yet to be reported."""
        self.stored = 0
        self.on_version: Callable[[int], Awaitable[None]] | None = None
        """If set, it is told the version of the weights before each fragment's first action."""
        self._place, self._slot, self._sender = place, place.slot, sender
        self._clients, self._client = dict(clients), next(iter(clients.values()))
        self._buffers: dict[str, Any] = sender.buffers if sender else {}
        self._rollout = spec.rollout if sender else -1
        self._ticket: Ticket | None = None
        self._asked: asyncio.Future[Ticket] | None = None
        self._t = 0
        """How many steps the fragment has so far."""
        self._moment: Moment | None = None
        """The moment of the next `act`. Only a repeatable run has one."""
        self._questions = 0
        self._observes = bool(sender)
        """A Loop may leave `observe` out of evaluation. A step of the env then stands for it."""

    async def query(self, method: str, inputs: dict[str, Nest], policy: str | None = None) -> Nest:
        if self._t == self._rollout:  # The next `act` would have the next fragment's weights.
            self._close_early()
        if self._ticket is None:
            await self._hold_ticket()
        version = self._moment[0] if self._moment else 0
        client, self._questions = self._client_of(policy), self._questions + 1
        inputs = self._with_memory(inputs)
        return await client.questions.ask(
            method, inputs, self._place.envs, version, self._questions - 1
        )

    async def prepare(self) -> None:
        """Called once, before the first episode of training."""
        if self.on_version:
            await self._hold_ticket()

    def start_episode(self) -> None:
        """Called by `Loop.reset`, and when `run_episode` returns."""
        self._client.forget(self._slot)

    def _close_early(self) -> None:
        """Hand over a full fragment before the next `act`, unless it needs that act's `obs`."""

    def _client_of(self, policy: str | None) -> InferenceClient:
        if policy is None and len(self._spec.models) == 1:
            return self._client
        if policy not in self._clients:
            raise ValueError(f"agent.query got policy={policy!r}. {suggest(policy, self._clients)}")
        return self._clients[policy]

    def _with_memory(self, inputs: dict[str, Nest]) -> dict[str, Nest]:
        """A recurrent model gets the state that the next `act` would, unless the Loop gave one."""
        if self._spec.model.state_size and isinstance(inputs, dict) and inputs:
            return {"state": self._client.state(self._slot, self.stepped)} | inputs
        return inputs

    async def _hold_ticket(self) -> None:
        if not self._sender:
            return
        if self._ticket is None:
            asked = self._asked = self._asked or self._sender.ask(self._place.loop)
            ticket = asked.result() if asked.done() else await self._sender.wait(asked)
            if self._asked is asked:  # Several questions may have waited, and the first takes it.
                self._asked, self._ticket = None, ticket
                self._moment = None if ticket.turn is None else (ticket.version, ticket.turn, 0)
                if self.on_version:
                    await self.on_version(ticket.version)
        if self._t == self._rollout - 1 and not self._asked:  # A step ahead hides the round trip.
            self._asked = self._sender.ask(self._place.loop)

    def _take_moment(self, moment: Moment) -> Moment:
        self._moment = moment[0], moment[1], moment[2] + 1
        return moment

    def _hand_over(self, contents: Sequence[object]) -> None:
        assert self._sender and self._ticket
        self._sender.ship(contents, Label(self._place.loop, self._ticket.version, self.episodes))
        self._t, self._ticket, self.episodes = 0, None, []


def fingerprint(action: Nest) -> object:
    """Equal for equal actions, and not changed with the action if that is changed in place."""
    if type(action) is ndarray:
        return action.tolist()
    if isinstance(action, dict | tuple):
        return {path: np.asarray(leaf).tolist() for path, leaf in leaves(action)}
    return np.asarray(action).tolist()

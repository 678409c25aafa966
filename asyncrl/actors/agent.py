"""What every kind of agent does: it holds a ticket for each fragment, and asks the model things.

The subclasses in single_env.py, vector_env.py, multi_agent_env.py and text_agent.py add `_act` and
`observe`. A Loop sees them through the `Agent` protocol.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.actors.inference_client import InferenceClient
from asyncrl.actors.spec import ActorSpec
from asyncrl.data import Nest, leaves
from asyncrl.errors import suggest
from asyncrl.models.inference import Moment
from asyncrl.records import Episode, Label, Ticket

_MOST_UNOBSERVED = 10_000


class Place(NamedTuple):
    """Where a Loop is in its run and in its process."""

    loop: int
    """The Loop's number in the run."""
    envs: int | range
    """The number in the run of its env, or the numbers of a VectorLoop's envs."""
    slot: Any
    """The index of its env in the process's arrays: an int, or a slice for a VectorLoop."""


class AgentCore:
    """With no `sender`, as in evaluation, it needs no tickets and stores nothing."""

    deterministic = False

    def __init__(
        self,
        spec: ActorSpec,
        clients: Mapping[str, InferenceClient],
        place: Place,
        sender: FragmentSender | None,
    ) -> None:
        self.issued: Any = None
        """The latest action, in a form that the Loop cannot change."""
        self.episodes: list[Episode] = []
        """The episodes that have ended and have yet to be reported."""
        self.stored = 0
        self.stepped = False
        """Whether the env has been stepped since the latest `act`."""
        self.on_version: Callable[[int], Awaitable[None]] | None = None
        """If set, it is told the version of the weights before each fragment's first action."""
        self._spec, self._place, self._slot, self._sender = spec, place, place.slot, sender
        self._clients, self._client = dict(clients), next(iter(clients.values()))
        self._buffers: dict[str, Any] = sender.buffers if sender else {}
        self._rollout = spec.rollout if sender else -1
        self._ticket: Ticket | None = None
        self._asked: asyncio.Future[Ticket] | None = None
        self._t = 0
        """How many steps the fragment has so far."""
        self._moment: Moment | None = None
        """The moment of the next `act`. Only a repeatable run has one."""
        self._questions = self._unobserved = 0
        self._acted: Any = None
        """The step that the latest `act` was given, until that act is observed."""
        self._overtaken = False
        """Whether an `act` has come between an earlier one's step of the env and any `observe`."""
        self._observes = bool(sender)
        """A Loop may leave `observe` out of evaluation. A step of the env then stands for it."""
        self._acting = False
        self._turn: asyncio.Event | None = None
        """Made when a second `act` first has to wait, as under `asyncio.gather`."""

    async def act(self, step: Any) -> Nest:
        while self._acting:
            self._turn = self._turn or asyncio.Event()
            await self._turn.wait()
        self._acting = True
        try:
            return await self._act(step)
        finally:
            self._acting = False
            if self._turn:
                self._turn.set()
                self._turn.clear()

    async def query(self, method: str, inputs: dict[str, Nest], policy: str | None = None) -> Nest:
        if self._t == self._rollout:  # The next `act` would have the next fragment's weights.
            self._close_fragment(None)
        if self._ticket is None:
            await self._hold_ticket()
        version = self._moment[0].version if self._moment else 0
        client, self._questions = self._client_of(policy), self._questions + 1
        inputs = self._with_memory(inputs)
        return await client.questions.ask(
            method, inputs, self._place.envs, version, self._questions - 1
        )

    async def store(self, *_: object, **__: object) -> None:
        raise TypeError(
            "agent.store needs a Loop or a VectorLoop whose actions are not text. With several "
            "agents, call agent.act, and give your own actions to self.step and agent.observe."
        )

    async def prepare(self) -> None:
        """Called once, before the first episode of training."""
        if self.on_version:
            await self._hold_ticket()

    def start_episode(self) -> None:
        """Called by `Loop.reset`, and when `run_episode` returns."""
        self._client.forget(self._slot)

    async def _act(self, step: Any) -> Nest:
        raise NotImplementedError

    def _close_fragment(self, step: Any) -> None:
        """Hand over a full fragment. `step` is what `act` has been given next, if anything."""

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
                self._moment = None if ticket.turn is None else (ticket, 0)
                if self.on_version:
                    await self.on_version(ticket.version)
        if self._t == self._rollout - 1 and not self._asked:  # A step ahead hides the round trip.
            self._asked = self._sender.ask(self._place.loop)

    def _take_moment(self, moment: Moment) -> Moment:
        self._moment = moment[0], moment[1] + 1
        return moment

    def _hand_over(self, contents: Sequence[object]) -> None:
        assert self._sender and self._ticket
        self._sender.ship(contents, Label(self._place.loop, self._ticket, self.episodes))
        self._t, self._ticket, self.episodes = 0, None, []

    def _count_unobserved(self) -> None:
        """The learner would wait for ever for a Loop that only acts."""
        self._unobserved += bool(self._sender)
        if self._unobserved > _MOST_UNOBSERVED:
            raise RuntimeError(
                f"A Loop called agent.act {_MOST_UNOBSERVED:,} times without a call to "
                "agent.observe. Add `await self.agent.observe(action, step)` after each step."
            )


def check_can_store(spec: ActorSpec) -> None:
    if not spec.off_policy:
        raise ValueError(
            "agent.store keeps an action that the model did not choose, and an on-policy algorithm "
            "cannot learn from that. Use agent.act and agent.observe, or an off-policy algorithm."
        )
    if spec.model.state_size:
        raise ValueError(
            "agent.store makes no forward pass, so a recurrent model's memory would miss the step. "
            "Call agent.act, and give your own action to self.step and agent.observe."
        )


def refuse_observe(acted: object) -> NoReturn:
    """`acted` is the step that the latest `act` was given, if that act still waits."""
    if acted is None:
        raise RuntimeError(
            "agent.observe completes an agent.act, but none is waiting for it. To keep a step "
            "whose action is your own, use agent.store."
        )
    raise ValueError(
        "agent.observe got the step that agent.act was given. Give it the step that the "
        "action led to, which self.step returned."
    )


def refuse_late_observe() -> NoReturn:
    raise RuntimeError(
        "agent.observe completes the latest agent.act, but that came after self.step, which "
        "played an earlier one. Call agent.observe before the next agent.act."
    )


def fingerprint(action: Nest) -> object:
    """Equal for equal actions, and not changed with the action if that is changed in place."""
    if type(action) is np.ndarray:
        return action.tolist()
    if isinstance(action, dict | tuple):
        return {path: np.asarray(leaf).tolist() for path, leaf in leaves(action)}
    return np.asarray(action).tolist()

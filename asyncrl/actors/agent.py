"""What every kind of agent does: it holds a ticket for each fragment, and hands that over."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.actors.inference_client import InferenceClient
from asyncrl.actors.spec import ActorSpec
from asyncrl.data import Nest, leaves
from asyncrl.models.repeatable import Stamp
from asyncrl.replay.fragments import Episode

_MOST_UNOBSERVED = 10_000


class AgentCore:
    """With no `sender`, as in evaluation, it needs no tickets and stores nothing."""

    def __init__(
        self,
        spec: ActorSpec,
        clients: dict[str, InferenceClient],
        lane: Any,
        sender: FragmentSender | None,
    ) -> None:
        """`lane` is the Loop's number in its process, or for a vector env a slice of rows."""
        self.issued: Any = None
        """The latest action, in a form that the Loop cannot change."""
        self.episodes: list[Episode] = []
        """Those that have ended and are yet to be reported."""
        self.stored = 0
        self.on_version: Callable[[int], Awaitable[None]] | None = None
        """If set, it is told the version of the weights before each fragment's first action."""
        self._clients, self._lane, self._sender = clients, lane, sender
        self._client = next(iter(clients.values()))
        self._buffers: dict[str, Any] = sender.buffers if sender else {}
        self._rollout = sender.rollout if sender else -1
        self._ticket: int | None = None
        self._asked: asyncio.Future[int] | None = None
        self._t = self._unobserved = 0
        self._acted: Any = None
        """What an `act` that waits for its `observe` was given."""
        self.stepped = False
        """Whether the env has been stepped since the latest `act`."""
        self._overtaken = False
        """Whether an `act` has come between an earlier one's step of the env and any `observe`."""
        self._observes = bool(sender)
        """A Loop may leave `observe` out of evaluation. A step of the env then stands for it."""
        self._info_packer = spec.info_packer
        self._stamp: Stamp | None = None
        """Of the next `act`, in a repeatable run."""
        self._acting = False
        self._turn: asyncio.Event | None = None
        """Made when a second `act` first has to wait, as under `asyncio.gather`."""

    async def act(self, step: Any) -> Any:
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

    async def _act(self, step: Any) -> Any:
        raise NotImplementedError

    async def prepare(self) -> None:
        """Called once, before the first episode of training."""
        if self.on_version:
            await self._hold_ticket()

    def start_episode(self) -> None:
        """Called by `Loop.reset`, and when `run_episode` returns."""
        self._client.forget(self._lane)

    async def _hold_ticket(self) -> None:
        if self._sender and self._ticket is None:
            asked = self._asked = self._asked or self._sender.ask(self._lane)
            self._ticket = asked.result() if asked.done() else await self._sender.wait(asked)
            self._asked, self._stamp = None, self._sender.first_stamp(self._ticket)
            if self.on_version:
                await self.on_version(self._stamp[0] if self._stamp else self._ticket)
        if self._sender and self._t == self._rollout - 1 and not self._asked:
            self._asked = self._sender.ask(self._lane)  # A step ahead, which hides the round trip.

    def _take_stamp(self, stamp: Stamp) -> Stamp:
        self._stamp = stamp[0], stamp[1], stamp[2] + 1
        return stamp

    def _hand_over(self, content: Sequence[Any]) -> None:
        assert self._sender and self._ticket is not None
        self._sender.ship(content, self._ticket, self.episodes)
        self._t, self._ticket, self.episodes = 0, None, []

    def _count_unobserved(self) -> None:
        """The learner would wait for ever for a Loop that only acts."""
        self._unobserved += bool(self._sender)
        if self._unobserved > _MOST_UNOBSERVED:
            raise RuntimeError(
                f"A Loop called agent.act {_MOST_UNOBSERVED:,} times without a call to "
                "agent.observe. Add `await self.agent.observe(action, step)` after each step."
            )

    def _refuse_late_observe(self) -> NoReturn:
        raise RuntimeError(
            "agent.observe completes the latest agent.act, but that came after self.step, which "
            "played an earlier one. Call agent.observe before the next agent.act."
        )

    def _refuse_observe(self) -> NoReturn:
        if self._acted is None:
            raise RuntimeError("agent.observe completes an agent.act, but none is waiting for it.")
        raise ValueError(
            "agent.observe got the step that agent.act was given. Give it the step that the "
            "action led to, which self.step returned."
        )


def fingerprint(action: Nest) -> object:
    """Equal for equal actions, and not changed with the action if that is changed in place."""
    if type(action) is np.ndarray:
        return action.tolist()
    if isinstance(action, dict | tuple):
        return {path: np.asarray(leaf).tolist() for path, leaf in leaves(action)}
    return np.asarray(action).tolist()

"""The rules for the order of a Loop's calls to its agent, which every kind of agent obeys.

A Loop that breaks them would store wrong steps or hang its run, so it gets an error instead.
"""

import asyncio
from typing import Any, NoReturn

from asyncrl.actors.spec import ActorSpec
from asyncrl.data import Nest, Step

_MOST_UNOBSERVED = 10_000


class CallOrder:
    """The base of the agents. A subclass writes `_act` or `act`, `observe` and maybe `_store`."""

    # With these apart, an agent has few enough other attributes for Python to read them quickly.
    __slots__ = ("__dict__", "_acted", "_busy", "_overtaken", "_spec", "_turn", "_unobserved")
    deterministic = False

    def __init__(self, spec: ActorSpec, training: bool) -> None:
        self.stepped = self.restarted = False
        """Whether the Loop has called `step`, and a VectorLoop's `restart`, since its last act."""
        self._spec, self._training = spec, training
        self._acted: Any = None
        """The step that the latest `act` was given, until that act is observed."""
        self._overtaken = False
        """Whether an `act` has come between an earlier one's step of the env and any `observe`."""
        self._unobserved = 0
        self._busy = False
        self._turn: asyncio.Event | None = None
        """Made when a second call first has to wait, as under `asyncio.gather`."""

    async def act(self, step: Any) -> Nest:
        if self._busy:
            await self._wait_for_turn()
        self._busy = True
        try:
            return await self._act(step)
        finally:
            self._busy = False
            if self._turn:
                self._turn.set()

    async def store(
        self, step: Step, action: Nest, next_step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        if not self._training:
            return
        await self._wait_for_turn()
        self._busy = True
        try:
            await self._store(step, action, next_step, extras)
        finally:
            self._busy = False
            if self._turn:
                self._turn.set()

    def note_vector_step(self) -> None:
        """A VectorLoop never returns, so one that only steps its envs must be caught here."""
        if self.stepped:
            self._count_unobserved()
        self.stepped = True

    async def _act(self, step: Any) -> Nest:
        raise NotImplementedError

    async def _store(self, step: Step, action: Nest, next_step: Step, extras: Nest) -> None:
        raise TypeError(
            "agent.store needs a Loop or a VectorLoop whose actions are not text. With several "
            "agents, call agent.act, and give your own actions to self.step and agent.observe."
        )

    async def _wait_for_turn(self) -> None:
        while self._busy:
            self._turn = self._turn or asyncio.Event()
            self._turn.clear()
            await self._turn.wait()

    def _begin_act(self) -> bool:
        """Forget any earlier act that is unobserved, and say whether there was one."""
        looked_ahead, self._acted = self._acted is not None, None
        self._overtaken |= looked_ahead and self.stepped
        self.stepped = self.restarted = False
        self._count_unobserved()
        return looked_ahead

    def _begin_store(self, step: Step, next_step: Step) -> None:
        """The step then waits for `observe`, as if it had been given to `act`."""
        are_steps = isinstance(step, Step) and isinstance(next_step, Step)
        if not are_steps or step is next_step or step.done is True:
            raise ValueError(
                "agent.store takes the Step that was acted on, which is not done, then the action, "
                "and then the Step that the action led to."
            )
        if not self._spec.off_policy:
            raise ValueError(
                "agent.store keeps an action that the model did not choose, and an on-policy "
                "algorithm cannot learn from that. Use agent.act and agent.observe, or an "
                "off-policy algorithm."
            )
        if self._spec.model.state_size:
            raise ValueError(
                "agent.store makes no forward pass, so a recurrent model's memory would miss the "
                "step. Call agent.act, and give your own action to self.step and agent.observe."
            )
        self._acted, self._overtaken, self.restarted = step, False, False

    def _begin_observe(self, step: Step) -> Step:
        """Give the step that the act was given, which `step` now completes."""
        if (acted := self._acted) is None or step is acted:
            refuse_observe(acted)
        if self._overtaken and not self.stepped:
            refuse_late_observe()
        if self.restarted:
            raise RuntimeError("Call agent.observe before self.restart, which hides episode ends.")
        self._acted, self._unobserved, self._overtaken = None, 0, False
        return acted

    def _count_unobserved(self) -> None:
        """The learner would wait for ever for a Loop that stores nothing."""
        self._unobserved += self._training
        if self._unobserved > _MOST_UNOBSERVED:
            raise RuntimeError(
                f"A Loop acted or stepped {_MOST_UNOBSERVED:,} times without a call to "
                "agent.observe or agent.store. Await one of them after each step."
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

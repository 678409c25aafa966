"""The policy and the learner, as one Loop sees them."""

import asyncio
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from asyncrl.data import Step, leaves
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.replay.fragments import Episode

if TYPE_CHECKING:
    from asyncrl.loops.batcher import Batcher
    from asyncrl.loops.feed import Feed

MOST_UNOBSERVED = 10_000


class Agent:
    """Chooses actions and takes in what they led to. This one, for evaluation, stores nothing.

    ```
    action = await agent.act(step)
    step = await loop.step(action)
    await agent.observe(action, step)
    ```
    """

    def __init__(self, batcher: "Batcher", lane: int) -> None:
        self.issued: Any = None
        """The fingerprint of the latest action."""
        self.episodes: list[Episode] = []
        """Those that have ended and are yet to be reported."""
        self._batcher, self._lane = batcher, lane

    async def act(self, step: Step) -> Any:
        """The action for `step.obs`, which the env's action space contains."""
        self._batcher.show(self._lane, step)
        action = await self._batcher.request(self._lane, 0)
        self.issued = fingerprint(action)
        return action

    async def observe(self, action: Any, step: Step, extras: dict[str, Any] | None = None) -> None:
        """Complete the latest `act` with the step that it led to. Train on `step.reward`.

        `extras` reach the loss as `batch.extras`, and need the same keys and shapes at each step.
        An `act` that is not observed is not trained on.
        """

    def start_episode(self) -> None:
        """Called by `Loop.reset`, and when `run_episode` returns."""
        self._batcher.forget(self._lane)


class Storing(Agent):
    """Fills its lanes of the actor's table, and hands them over by the fragment."""

    def __init__(self, batcher: "Batcher", lane: Any, feed: "Feed") -> None:
        super().__init__(batcher, lane)
        self.stored = 0
        self._feed, self._table = feed, feed.tables[DEFAULT_MODULE]
        self._rollout = feed.rollout
        self._lanes = list(range(lane.start, lane.stop)) if isinstance(lane, slice) else [lane]
        self._ticket: int | None = None
        self._asked: asyncio.Future[int] | None = None
        self._t = 0
        self._acted: Step | None = None  # What an `act` that waits for its `observe` was given.
        self._unobserved = (0, 0)

    def _note_unobserved(self) -> None:
        """The learner would wait for ever for a Loop that only acts."""
        self._acted = None  # The new `act` overwrites its row, even if it is then cancelled.
        since, count = self._unobserved
        self._unobserved = self.stored, count + 1 if since == self.stored else 1
        if self._unobserved[1] > MOST_UNOBSERVED:
            raise never_observed()

    async def _hold_ticket(self) -> None:
        if self._ticket is None:
            asked = self._asked = self._asked or self._feed.ask()
            self._ticket = asked.result() if asked.done() else await self._feed.wait(asked)
            self._asked = None
        if self._t == self._rollout - 1 and not self._asked:
            self._asked = self._feed.ask()  # A step ahead, which hides the round trip.

    def _refuse_observe(self) -> NoReturn:
        if self._acted is None:
            raise RuntimeError("agent.observe completes an agent.act, but none is waiting for it.")
        raise ValueError(
            "agent.observe got the step that agent.act was given. Give it the step that the "
            "action led to, which self.step returned."
        )

    def _hand_over(self) -> None:
        assert self._ticket is not None
        self._feed.ship(self._lanes, self._ticket, self.episodes)
        self._t, self._ticket, self.episodes = 0, None, []


class TrainingAgent(Storing):
    def __init__(self, batcher: "Batcher", lane: int, feed: "Feed") -> None:
        super().__init__(batcher, lane, feed)
        self._rewards = self._table.steps["reward"][:, lane]
        self._latest: Step | None = None  # The last observed step, while its episode goes on.

    async def act(self, step: Step) -> Any:
        self._batcher.show(self._lane, step)
        if self._acted is not None:
            self._note_unobserved()
        if self._t == self._rollout:
            # Only now is it known what follows the fragment: the Loop may have changed `obs`.
            self._table.set_next(self._t - 1, self._lane, step)
            self._latest = None
            self._hand_over()
        if self._ticket is None or self._t == self._rollout - 1:
            await self._hold_ticket()
        if turn := self._batcher.join(self._lane, self._t):
            await turn
            if turn.error:
                raise turn.error
            action = turn.actions[self._lane]
        else:
            action = await self._batcher.request(self._lane, self._t)
        self.issued = action if type(action) is int else fingerprint(action)
        self._acted = step
        return action

    async def observe(self, action: Any, step: Step, extras: dict[str, Any] | None = None) -> None:
        if self._acted is None or step is self._acted:
            self._refuse_observe()
        self._acted = None
        if action is not self.issued and fingerprint(action) != self.issued:
            self._table.replace_action(self._t, self._lane, action)
        self._rewards[self._t] = step.reward
        if extras:
            self._table.add_extras(self._lane, extras)
        self._t += 1
        self.stored += 1
        if step.terminated or step.truncated:
            self._end_episode(step)
        else:
            self._latest = step

    def start_episode(self) -> None:
        super().start_episode()
        self._acted = None
        if self._latest is not None:
            self._end_episode(self._latest._replace(truncated=True))

    def _end_episode(self, step: Step) -> None:
        self._latest = None
        t = self._t - 1
        self._table.steps["terminated"][t, self._lane] = step.terminated
        self._table.steps["truncated"][t, self._lane] = step.truncated
        self._table.set_next(t, self._lane, step)
        if self._t == self._rollout:
            self._hand_over()


def never_observed() -> RuntimeError:
    return RuntimeError(
        f"A Loop called agent.act {MOST_UNOBSERVED:,} times without a call to "
        "agent.observe. Add `await self.agent.observe(action, step)` after each step."
    )


def fingerprint(action: Any) -> Any:
    """Equal for equal actions, and not changed with the action if that is changed in place."""
    if type(action) is np.ndarray:
        return action.tolist()
    if isinstance(action, dict | tuple):
        return {path: np.asarray(leaf).tolist() for path, leaf in leaves(action)}
    return np.asarray(action).tolist()

"""The agent of a VectorLoop."""

from typing import Any

import numpy as np

from asyncrl.data import Step, leaves, map_nest
from asyncrl.loops.agent import Agent, Storing


class VectorAgent(Agent):
    """Its lane is a slice of the actor's."""

    _lane: Any
    restarted = False
    """Whether `restart` has been called since the latest `act`."""

    async def act(self, step: Step) -> Any:
        self._batcher.show_rows(self._lane, step)
        return self._issue(await self._batcher.request_rows(self._lane, 0))

    def forget(self, rows: np.ndarray) -> None:
        """Called after each step, with the envs whose next `act` starts afresh."""
        self._batcher.forget(self._lane.start + np.flatnonzero(rows))

    def has_issued(self, action: Any) -> bool:
        ours, theirs = (dict(leaves(nest)) for nest in (self.issued, action))
        return ours.keys() == theirs.keys() and all(
            np.array_equal(ours[k], theirs[k]) for k in ours
        )

    def _issue(self, action: Any) -> Any:
        self.issued, self.restarted = map_nest(np.copy, action), False
        return action


class TrainingVectorAgent(Storing, VectorAgent):
    """The lanes keep in step. A step that only reset its env is stored as not `valid`."""

    _ended: np.ndarray

    async def act(self, step: Step) -> Any:
        self._batcher.show_rows(self._lane, step)
        if self._acted:
            self._note_unobserved()
        if self._t == self._rollout:
            # After `restart`, what a same-step env said of its finished episodes is out of date.
            info = {key: x for key, x in (step.info or {}).items() if key != "final_info"}
            self._table.set_next(self._t - 1, self._lane, step._replace(info=info), ~self._ended)
            self._hand_over()
        await self._hold_ticket()
        action = await self._batcher.request_rows(self._lane, self._t)
        self._acted = self._shown = step
        return self._issue(action)

    async def observe(self, action: Any, step: Step, extras: dict[str, Any] | None = None) -> None:
        if self._acted is None or step is self._acted:
            self._refuse_observe()
        self._acted = None
        if self.restarted:
            raise RuntimeError("Call agent.observe before self.restart, which hides episode ends.")
        if not self.has_issued(action):
            self._table.replace_action(self._t, self._lane, action)
        steps, here, idle = self._table.steps, (self._t, self._lane), self._shown.done
        if np.shape(step.reward) != idle.shape:
            raise ValueError(f"agent.observe needs {len(idle)} rewards, but got {step.reward!r}.")
        steps["reward"][here] = np.where(idle, 0, step.reward)
        steps["terminated"][here], steps["truncated"][here] = step.terminated, step.truncated | idle
        steps["valid"][here] = ~idle
        self._ended = step.done | idle
        if self._ended.any():
            self._table.set_next(self._t, self._lane, step, self._ended)
        if idle.any():
            self._table.set_next(self._t, self._lane, self._shown, idle)
        if extras:
            self._table.add_extras(self._lane.start, extras, rows=len(idle))
        self._t += 1
        self.stored += 1

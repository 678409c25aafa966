"""The agent and the stepper behind a VectorLoop."""

import asyncio
import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from asyncrl.actors.agent import AgentCore
from asyncrl.actors.stepper import Stepper
from asyncrl.data import Nest, Step, assign, leaves, map_nest, take
from asyncrl.envs import contract
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.info import keys_in, read_row
from asyncrl.envs.pools import Pool
from asyncrl.envs.wrapper_state import WrapperState
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.replay.fragments import Episode, make_episode


class VectorAgent(AgentCore):
    """Its lanes keep in step. A step that only reset its env is stored as not `valid`."""

    restarted = False
    """Whether `restart` has been called since the latest `act`."""
    _ended: np.ndarray

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._rows: list[int] = []
        """The env of each of `episodes`."""

    def add_episode(self, row: int, episode: Episode) -> None:
        """They are kept by env, as single envs would give them, whatever the width."""
        self.episodes.insert(place := bisect.bisect(self._rows, row), episode)
        self._rows.insert(place, row)

    async def _act(self, step: Step) -> Nest:
        lanes = self._lane
        self._client.show_rows(lanes, step)
        self._acted = None
        self._count_unobserved()
        if self._t == self._rollout:
            # After `restart`, what a same-step env said of its finished episodes is out of date.
            info = {key: x for key, x in (step.info or {}).items() if key != "final_info"}
            following = step._replace(info=info)
            self._buffers[DEFAULT_MODULE].set_next(self._t - 1, lanes, following, ~self._ended)
            self._rows = []
            self._hand_over(range(lanes.start, lanes.stop))
        await self._hold_ticket()
        if self._stamp:
            self._client.stamps[lanes.start] = self._take_stamp(self._stamp)
        action = await self._client.request_rows(lanes, self._t)
        self._acted, self.issued, self.restarted = step, map_nest(np.copy, action), False
        return action

    async def observe(
        self, action: Nest, step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        if self._sender is None:
            return
        if self._acted is None or step is self._acted:
            self._refuse_observe()
        shown, self._acted, self._unobserved = self._acted, None, 0
        buffer, here, idle = self._buffers[DEFAULT_MODULE], (self._t, self._lane), shown.done
        if self.restarted:
            raise RuntimeError("Call agent.observe before self.restart, which hides episode ends.")
        if not self.has_issued(action):
            buffer.replace_action(*here, action)
        if np.shape(step.reward) != idle.shape:
            raise ValueError(f"agent.observe needs {len(idle)} rewards, but got {step.reward!r}.")
        steps = buffer.steps
        steps["reward"][here], steps["valid"][here] = np.where(idle, 0, step.reward), ~idle
        steps["terminated"][here], steps["truncated"][here] = step.terminated, step.truncated | idle
        self._ended = step.done | idle
        for following, rows in (step, self._ended), (shown, idle):
            if rows.any():
                buffer.set_next(*here, following, rows)
        if extras:
            buffer.add_extras(self._lane.start, extras, rows=len(idle))
        self._t += 1
        self.stored += 1

    def forget(self, rows: np.ndarray) -> None:
        """Called after each step, with the envs whose next `act` starts afresh."""
        self._client.forget(self._lane.start + np.flatnonzero(rows))

    def has_issued(self, action: Nest) -> bool:
        ours, theirs = (dict(leaves(nest)) for nest in (self.issued, action))
        same_form = ours.keys() == theirs.keys()
        return same_form and all(np.array_equal(ours[key], theirs[key]) for key in ours)


class VectorStepper(Stepper[VectorAgent]):
    def make_pools(self, request: EnvRequest, groups: int) -> list[Pool]:
        """For itself and the other steppers of its process."""
        return self._plainly(self._source.make_pools, request, groups)

    def adopt(self, pool: Pool, index: int) -> None:
        self.env, self._pool, self._index = pool.env, pool, index
        self._check_spaces()
        pool.space = self._spaces.observation
        self.wrappers = WrapperState(self.env)
        self.on_episode: Callable[..., None] = self._agent.add_episode
        width = (pool.width,)
        self._read_obs = contract.reader(self._spaces.observation, "obs", width)
        self._returns, self._lengths = np.zeros(width), np.zeros(width, int)
        self._lives = np.zeros(width, int)
        self._resetting = np.zeros(width, bool)  # The rows whose next step only resets.
        self._over = np.zeros(width, bool)  # Those whose episode really ended in the last step.
        self._phase = "reset"

    async def reset(self) -> Step:
        self._enter("reset", then="step")
        obs, info = await self._call(self._pool.reset, self.seed)
        await self._film()
        nothing = np.zeros(self._pool.width, bool)
        return Step(self._checked(obs), np.zeros(len(nothing)), nothing, nothing.copy(), info)

    async def step(self, action: Nest) -> Step:
        self._enter("step", then="restart")
        self._steps += 1
        await self._call(self._pool.send, self._vet(action))
        await asyncio.sleep(0)  # Another group acts while this one's envs are at work.
        obs, reward, terminated, truncated, info = await self._call(self._pool.receive)
        await self._film()
        obs, played = self._checked(obs), ~self._resetting
        reward = np.where(played, self._column(reward, "reward", np.float64), 0.0)
        if not np.isfinite(reward).all():
            row = int(np.argmin(np.isfinite(reward)))
            raise self._breach(f"{self.place(row)}: reward is {reward[row]}, but must be finite.")
        terminated = self._column(terminated, "terminated", bool) & played
        truncated = self._column(truncated, "truncated", bool) & played
        self._over = terminated | truncated
        self._score(reward, played, info)
        if self._life_terminal:
            lives, self._lives = self._lives, np.array(self._lives_in(info))
            terminated |= (self._lives < lives) & played
            self._lives[self._over] = 0
        self._agent.forget(terminated | truncated | self._resetting)
        return Step(obs, self._shaped(reward), terminated, truncated, info)

    async def restart(self, step: Step) -> Step:
        self._enter("restart", then="step")
        self._agent.restarted = True
        obs, info, over = step.obs, step.info, self._over
        if self._pool.resets_on_step:
            self._resetting = over
        elif over.any():
            first, info = await self._call(self._pool.restart, over, info)
            obs = map_nest(np.copy, obs)
            assign(obs, over, take(self._checked(first), over))
        waiting = self._resetting
        return Step(obs, step.reward, step.terminated & waiting, waiting & ~step.terminated, info)

    def _enter(self, phase: str, then: str) -> None:
        self._go_on()
        if phase != self._phase:
            raise RuntimeError(
                f"A VectorLoop called self.{phase} where self.{self._phase} is due. "
                "It calls reset once, and then step and restart in turn."
            )
        self._phase = then

    def _score(self, reward: np.ndarray, played: np.ndarray, info: Any) -> None:
        self._returns += reward
        self._lengths += played
        ended = self._over | (self._lengths == self.max_steps) if self.max_steps else self._over
        if ended.any():
            rows = np.flatnonzero(ended)
            scores = zip(self._returns[rows].tolist(), self._lengths[rows].tolist(), strict=True)
            keys = keys_in(info, self._info_keys)
            for row, episode in zip(rows.tolist(), scores, strict=True):
                self.whole = bool(self._over[row])
                if keys:
                    outcome = read_row(info, keys, row, len(played), self.whole)
                    episode = make_episode(*episode, outcome)
                self.on_episode(row, episode)
            self._returns[rows] = self._lengths[rows] = 0

    def _checked(self, obs: Nest) -> Nest:
        try:
            return self._read_obs(obs)
        except contract.Breach as breach:
            raise self._breach(f"{self.place(breach.row)}: {breach}.") from None

    def _column(self, values: Any, field: str, dtype: DTypeLike) -> np.ndarray:
        column = np.asarray(values, dtype)
        if dtype is bool and (column != values).any():
            raise self._breach(f"{self.place()}: {field} is {values}, but must be bools.")
        if column.shape != self._over.shape:
            raise self._breach(
                f"{self.place()}: {field} has shape {column.shape}, not a row per env."
            )
        return column

    def _vet(self, action: Nest) -> Nest:
        if self._agent.has_issued(action):
            return map_nest(np.copy, self._agent.issued)  # It has the space's dtype.
        return self._checked_action(self._spaces.action, action, len(self._over))

    async def _film(self) -> None:
        if self.on_frame:
            self.on_frame(await self._call(self._pool.render))

"""The agent and the stepper behind a VectorLoop."""

import asyncio
import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from asyncrl.actors.agent import AgentCore
from asyncrl.actors.fragment_end import FragmentEnd
from asyncrl.actors.rollout_buffer import RolloutBuffer
from asyncrl.actors.stepper import Stepper
from asyncrl.data import Nest, Step, assign, leaves, map_nest, take
from asyncrl.envs import contract
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.info import info_of_row, keys_in, read_row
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
        self._latest: Step | None = None
        """The last observed step, while its fragment is here."""
        self._unobserved_ends: Any = False
        """The envs whose episodes have ended since then."""
        if self._sender:
            self._buffer: RolloutBuffer = self._buffers[DEFAULT_MODULE]
            self._end = FragmentEnd(self._buffer, self._lane)

    def add_episode(self, row: int, episode: Episode) -> None:
        """They are kept by env, as single envs would give them, whatever the width."""
        self.episodes.insert(place := bisect.bisect(self._rows, row), episode)
        self._rows.insert(place, row)

    async def _act(self, step: Step) -> Nest:
        lanes = self._lane
        self._client.show_rows(lanes, step)
        if self._sender and self._acted is not None:
            self._end.looks_ahead = True
            self._overtaken |= self.stepped
        self._acted, self.stepped = None, False
        self._count_unobserved()
        if self._sender and self._unobserved_ends is not False:
            self._truncate(self._unobserved_ends)
        if self._t == self._rollout:
            self._end.close(_going_on(step))
            self._rows, self._latest = [], None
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
        self._client.commit(self._lane)
        if self._sender is None:
            self._observes = True
            return
        if self._acted is None or step is self._acted:
            self._refuse_observe()
        if self._overtaken and not self.stepped:
            self._refuse_late_observe()
        shown, self._acted, self._unobserved, self._overtaken = self._acted, None, 0, False
        buffer, here, idle = self._buffer, (self._t, self._lane), shown.done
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
        if self._info_packer:
            infos = (info_of_row(step.info, row, done) for row, done in enumerate(step.done))
            buffer.set_info(*here, np.stack(list(map(self._info_packer.pack, infos))))
        if self._t == self._rollout - 1 or self._end.watching:
            self._end.observe(self._t, _going_on(step), ~self._ended)
        self._latest, self._unobserved_ends = step, False
        self._t += 1
        self.stored += 1

    def forget(self, rows: np.ndarray) -> None:
        """Called after each step, with the envs whose next `act` starts afresh."""
        if not self._observes:
            self._client.commit(self._lane)
        self._client.forget(self._lane.start + np.flatnonzero(rows))
        self._unobserved_ends, self.stepped = rows | self._unobserved_ends, True

    def _truncate(self, rows: np.ndarray) -> None:
        """Those envs' last observed steps must not lead on into their next episodes."""
        self._unobserved_ends = False
        if not rows.any():
            return
        self._end.cut()
        if self._latest is not None:
            rows = rows & ~self._ended
            self._buffer.steps["truncated"][self._t - 1, self._lane] |= rows
            self._buffer.set_next(self._t - 1, self._lane, _going_on(self._latest), rows)

    def has_issued(self, action: Nest) -> bool:
        ours, theirs = (dict(leaves(nest)) for nest in (self.issued, action))
        same_form = ours.keys() == theirs.keys()
        return same_form and all(np.array_equal(ours[key], theirs[key]) for key in ours)


def _going_on(step: Step) -> Step:
    """Without what a same-step env says of its finished episodes."""
    return step._replace(info={k: x for k, x in (step.info or {}).items() if k != "final_info"})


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

"""Calls one vector env for its VectorLoop: resets, checks, timing and the scores."""

import asyncio
from typing import Any

import numpy as np

from asyncrl.data import Step, assign, map_nest, take
from asyncrl.envs import contract
from asyncrl.envs.pools import Pool
from asyncrl.errors import EnvError
from asyncrl.loops.caller import Caller


class VectorStepper(Caller):
    def open(self, pool: Pool, index: int) -> None:
        self.env, self._pool, self._index = pool.env, pool, index
        self._check_spaces()
        self.on_episode = lambda row, episode: self._agent.episodes.append(episode)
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

    async def step(self, action: Any) -> Step:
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
            raise EnvError(f"{self.place(row)}: reward is {reward[row]}, but must be finite.")
        terminated = self._column(terminated, "terminated", bool) & played
        truncated = self._column(truncated, "truncated", bool) & played
        self._over = terminated | truncated
        self._score(reward, played)
        if self._life_terminal:
            lives, self._lives = self._lives, np.array(self._lives_in(info))
            terminated |= (self._lives < lives) & played
            self._lives[self._over] = 0
        self._agent.forget(terminated | truncated | self._resetting)
        reward *= self._scale
        return Step(obs, reward.clip(-1, 1) if self._clip else reward, terminated, truncated, info)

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
        if phase != self._phase:
            raise RuntimeError(
                f"A VectorLoop called self.{phase} where self.{self._phase} is due. "
                "It calls reset once, and then step and restart in turn."
            )
        self._phase = then

    def _score(self, reward: np.ndarray, played: np.ndarray) -> None:
        self._returns += reward
        self._lengths += played
        ended = self._over | (self._lengths == self.max_steps) if self.max_steps else self._over
        if ended.any():
            rows = np.flatnonzero(ended)
            scores = zip(self._returns[rows].tolist(), self._lengths[rows].tolist(), strict=True)
            for row, episode in zip(rows.tolist(), scores, strict=True):
                self.on_episode(row, episode)
            self._returns[rows] = self._lengths[rows] = 0

    def _checked(self, obs: Any) -> Any:
        try:
            return self._read_obs(obs)
        except contract.Breach as breach:
            raise EnvError(f"{self.place(breach.row)}: {breach}.") from None

    def _column(self, values: Any, field: str, dtype: Any) -> np.ndarray:
        column = np.asarray(values, dtype)
        if dtype is bool and (column != values).any():
            raise EnvError(f"{self.place()}: {field} is {values}, but must be bools.")
        if column.shape != self._over.shape:
            raise EnvError(f"{self.place()}: {field} has shape {column.shape}, not a row per env.")
        return column

    def _vet(self, action: Any) -> Any:
        if self._agent.has_issued(action):
            return map_nest(np.copy, self._agent.issued)  # It has the space's dtype.
        space = self._spaces.action
        if (checked := contract.read_action(space, action, self._over.shape)) is not None:
            return checked
        raise ValueError(f"{self.place()} was given actions {action!r}, not all in {space}.")

    async def _film(self) -> None:
        if self.on_frame:
            self.on_frame(await self._call(self._pool.render))

"""Calls one env for its Loop: seeding, threads, checks, timing and the score."""

import copy
import functools
from asyncio import CancelledError
from collections.abc import Mapping
from math import isfinite
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from asyncrl.data import Step, map_nest
from asyncrl.envs import contract
from asyncrl.envs.backends import Order
from asyncrl.errors import EnvError
from asyncrl.loops.agent import fingerprint
from asyncrl.loops.caller import Caller
from asyncrl.loops.lineup import Lineup

_BOOLS = {True: True, False: False}
_new_tuple = tuple.__new__  # Twice as quick as calling Step.


class Stepper(Caller):
    lineup: Lineup | None = None

    async def open(self, order: Order) -> None:
        await self._make(order)
        self._check_spaces()
        self._read_obs = contract.reader(self._spaces.observation, "obs")
        self._adjusts = order.render or self._clip or self._life_terminal or self._scale != 1
        space: Any = self._spaces.action
        as_numpy = self._source.backend.prefers_numpy and isinstance(space, Discrete)
        self._choices = list(np.arange(space.n)) if as_numpy else []
        self._return, self._length, self._lives = 0.0, 0, 0
        self._playing = False
        self._next_life: Step | None = None

    async def reset(self, options: dict[str, Any] | None) -> Step:
        self.end_episode()
        self._agent.start_episode()
        step, self._next_life = self._next_life or await self._reset_env(options), None
        self._playing = True
        return step

    async def step(self, action: Any) -> Step:
        if not self._playing:
            raise RuntimeError("No episode is in play. Call `await self.reset()` before a step.")
        if type(action) is not int or action != self._agent.issued:
            action = self._vet(action)
        elif self._choices:
            action = self._choices[action]
        self._steps += 1
        if self.lineup:
            try:
                await self.lineup.join(order := [self, action])
            except CancelledError:
                self.lineup.put_off_cancel()
            step: Any = order[1]
            if type(step) is not Step:
                raise step
        elif self._thread:
            step = self._count(await self._call(self.env.step, action))
        else:  # What `_call` does, without its cost for the usual env.
            self.calls += 1
            began = perf_counter()
            try:
                result = self.env.step(action)
                self._stopwatch.seconds["env"] += perf_counter() - began
                if type(result) is not tuple:
                    result = await self._wait(result)
            except (Exception, SystemExit) as error:
                self._blame(error)
                raise
            finally:
                self.calls += 1
            step = self._count(result)
        return await self._adjust(step) if self._adjusts else step

    def step_now(self, action: Any) -> Step:
        """For the lineup, which keeps the time."""
        self.calls += 1
        try:
            result = self.env.step(action)
        except (Exception, SystemExit) as error:
            self._blame(error)
            raise
        finally:
            self.calls += 1
        return self._count(result)

    def end_episode(self) -> None:
        """Count the episode in play, if it has had a step and its game is not going on."""
        self._playing = False
        if self._length and not self._next_life:
            self._agent.episodes.append((self._return, self._length))
            self._return, self._length = 0.0, 0

    def drop_episode(self) -> None:
        self._return, self._length, self._playing, self._next_life = 0.0, 0, False, None
        if self._scorekeeper:
            self._scorekeeper.take()

    def _count(self, result: Any) -> Step:
        """A checked copy of the env's answer, which goes into the score."""
        try:
            try:
                obs, reward, terminated, truncated, info = result
                terminated, truncated = _BOOLS[terminated], _BOOLS[truncated]
            except (TypeError, ValueError, KeyError):
                obs, reward, terminated, truncated, info = contract.read_step(result)
            obs = self._read_obs(obs)
            if type(reward) is not float or not isfinite(reward):
                reward = contract.read_reward(reward)
        except contract.Breach as breach:
            raise EnvError(f"{self.place()}: {breach}.") from None
        self._return += self._scorekeeper.take() if self._scorekeeper else reward
        self._length += 1
        if self._length == self.max_steps:
            truncated = True
        if terminated or truncated:
            self.end_episode()
        return _new_tuple(Step, (obs, reward, terminated, truncated, info))

    async def _reset_env(self, options: dict[str, Any] | None) -> Step:
        arguments = {"seed": self.seed, "options": options}
        given = {name: value for name, value in arguments.items() if value is not None}
        try:
            result = await self._call(functools.partial(self.env.reset, **given))
        except TypeError as error:
            if "reset() got an unexpected keyword" not in str(error):
                raise
            raise EnvError(
                f"{error}. Write reset(self, *, seed=None, options=None), or for the old "
                "interface set env.backend=gym."
            ) from None
        self.seed = None
        try:
            if not (
                isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
            ):
                raise contract.Breach(
                    "reset must return (obs, info), where info is a dict. "
                    "For the old interface, set env.backend=gym"
                )
            step = Step(self._read_obs(result[0]), 0.0, False, False, result[1])
        except contract.Breach as breach:
            raise EnvError(f"{self.place()}, on reset: {breach}.") from None
        self._lives = step.info.get("lives", 0)
        await self._film()
        return step

    async def _adjust(self, step: Step) -> Step:
        """What is trained on. The score has already counted the step as it was."""
        await self._film()
        reward = step.reward * self._scale
        step = step._replace(reward=max(-1.0, min(reward, 1.0)) if self._clip else reward)
        if self._life_terminal:
            lives, self._lives = self._lives, self._lives_in(step.info)
            if self._lives < lives and not step.done:
                self._next_life = Step(copy.deepcopy(step.obs), 0.0, False, False, step.info)
                self._playing = False
                return step._replace(terminated=True)
        return step

    def _vet(self, action: Any) -> Any:
        """A copy that the env may change, of an action that its space contains."""
        space, plain = self._spaces.action, type(action) is np.ndarray
        typed = action.dtype == space.dtype if plain else isinstance(action, dict | tuple)
        if typed and fingerprint(action) == self._agent.issued:
            return action.copy() if plain else map_nest(copy.copy, action)
        if (checked := contract.read_action(space, action)) is not None:
            return checked
        raise ValueError(f"{self.place()} was given action {action!r}, which is not in {space}.")

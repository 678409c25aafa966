"""Calls one env for its Loop: seeding, threads, checks, timing and the score."""

import copy
import functools
import inspect
from math import isfinite
from time import perf_counter
from typing import Any

import numpy as np

from asyncrl.data import Step, map_nest
from asyncrl.envs import contract
from asyncrl.envs.source import EnvSource
from asyncrl.errors import EnvError
from asyncrl.loops.agent import Agent, fingerprint
from asyncrl.loops.stopwatch import Stopwatch
from asyncrl.rpc.worker import Worker
from asyncrl.spaces import Spaces
from asyncrl.tally import Tally


class Stepper:
    def __init__(
        self, source: EnvSource, spaces: Spaces, agent: Agent, tally: Tally, stopwatch: Stopwatch
    ) -> None:
        self.env: Any = None
        self.tally = tally
        self.seed: int | None = None
        """For the next reset only."""
        self.calls = 0
        self.max_steps: int | None = None
        self._source, self._spaces, self._agent, self._stopwatch = source, spaces, agent, stopwatch
        self._read_obs = contract.reader(spaces.observation, "obs")
        self._read_action = contract.reader(spaces.action, "action")
        self._thread = Worker() if source.config.threads else None
        self._index = self._steps = self._length = 0
        self._return = 0.0
        self._playing = False

    async def open(self, index: int) -> None:
        self._index = index
        # On its thread, if it has one: rendering contexts and connections are tied to theirs.
        self.env = await (self._thread or Worker(threaded=False)).run(self._source.make, index)
        self.max_steps = self._source.max_steps
        if (found := self._source.spaces_of(self.env)) != self._spaces:
            raise EnvError(f"{self._source.name} (env {index}) has {found}, not {self._spaces}.")

    async def close(self) -> None:
        if hasattr(self.env, "close"):
            await self._call(self.env.close)
        if self._thread:
            self._thread.close()

    async def reset(self, options: dict[str, Any] | None) -> Step:
        self.end_episode()
        self._agent.start_episode()
        arguments = {"seed": self.seed, "options": options}
        given = {name: value for name, value in arguments.items() if value is not None}
        result = await self._call(functools.partial(self.env.reset, **given))
        self.seed = None
        try:
            if not (isinstance(result, tuple) and len(result) == 2):
                raise contract.Breach("reset must return two values, (obs, info)")
            step = Step(self._read_obs(result[0]), 0.0, False, False, result[1])
        except contract.Breach as breach:
            raise EnvError(f"{self.place()}, on reset: {breach}.") from None
        self._playing = True
        return step

    async def step(self, action: Any) -> Step:
        if not self._playing:
            raise RuntimeError("No episode is in play. Call `await self.reset()` before a step.")
        if type(action) is not int or action != self._agent.issued:
            action = self._vet(action)
        self._steps += 1
        if self._thread:
            result = await self._call(self.env.step, action)
        else:  # What `_call` does, without its cost for the usual env.
            self.calls += 1
            began = perf_counter()
            try:
                result = self.env.step(action)
                self._stopwatch.seconds["env"] += perf_counter() - began
                if type(result) is not tuple:
                    result = await self._wait(result)
            except Exception as error:
                error.add_note(f"Raised by {self.place()}.")
                raise
            finally:
                self.calls += 1
        try:
            try:
                obs, reward, terminated, truncated, info = result
                terminated, truncated = bool(terminated), bool(truncated)
            except (TypeError, ValueError):
                raise contract.Breach(
                    "step must return (obs, reward, terminated, truncated, info), with two bools"
                ) from None
            obs = self._read_obs(obs)
            if type(reward) is not float or not isfinite(reward):
                reward = contract.read_reward(reward)
        except contract.Breach as breach:
            raise EnvError(f"{self.place()}: {breach}.") from None
        self._return += reward
        self._length += 1
        if self._length == self.max_steps:
            truncated = True
        if terminated or truncated:
            self.end_episode()
        return tuple.__new__(Step, (obs, reward, terminated, truncated, info))  # Twice as quick.

    def end_episode(self) -> None:
        """Count the episode in play, if it has had a step."""
        if self._length:
            self._agent.episodes.append((self._return, self._length))
        self._return, self._length, self._playing = 0.0, 0, False

    def place(self) -> str:
        return f"{self._source.name} (env {self._index}) at step {self._steps}"

    def _vet(self, action: Any) -> Any:
        """A copy that the env may change, of an action that its space contains."""
        if fingerprint(action) == self._agent.issued:
            return action.copy() if type(action) is np.ndarray else map_nest(copy.copy, action)
        space = self._spaces.action
        try:
            if space.contains(checked := self._read_action(action)):
                return checked
        except contract.Breach:
            pass
        raise ValueError(f"{self.place()} was given action {action!r}, which is not in {space}.")

    async def _call(self, function: Any, *args: Any) -> Any:
        self.calls += 1
        began = perf_counter()
        try:
            result = self._thread.run(function, *args) if self._thread else function(*args)
            self._stopwatch.seconds["env"] += perf_counter() - began
            return await self._wait(result)
        except Exception as error:
            error.add_note(f"Raised by {self.place()}.")
            raise
        finally:
            self.calls += 1

    async def _wait(self, result: Any) -> Any:
        while inspect.isawaitable(result):
            self._stopwatch.wait("env")
            try:
                result = await result
            finally:
                self._stopwatch.wait("env", -1)
        return result

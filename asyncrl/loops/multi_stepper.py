"""Calls one PettingZoo env for its MultiAgentLoop: checks, timing and the scores."""

import functools
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from asyncrl.data import Step, Steps
from asyncrl.envs import contract
from asyncrl.envs.backends import Order
from asyncrl.envs.games import News, as_game
from asyncrl.errors import EnvError
from asyncrl.loops.agent import fingerprint
from asyncrl.loops.caller import Caller


class MultiStepper(Caller):
    async def open(self, order: Order) -> None:
        await self._make(order)
        self._check_spaces()
        self._game, self._agents = as_game(self.env), self._source.agents
        self._readers = {
            agent: contract.reader(spaces.observation, f"the obs of {agent}")
            for agent, spaces in self._agents.items()
        }
        self._returns: defaultdict[Any, float] = defaultdict(float)
        self._length = 0
        self._due: list[Any] | None = None

    async def reset(self, options: dict[str, Any] | None) -> Steps:
        self.end_episode()
        self._agent.start_episode()
        arguments = {"seed": self.seed, "options": options}
        given = {name: value for name, value in arguments.items() if value is not None}
        self.seed = None
        return await self._play(functools.partial(self._game.reset, **given))

    async def step(self, actions: Mapping[Any, Any]) -> Steps:
        if self._due is None:
            raise RuntimeError("No episode is in play. Call `await self.reset()` before a step.")
        if not isinstance(actions, Mapping) or actions.keys() != set(self._due):
            raise ValueError(
                f"self.step needs a dict with an action for each of {self._due}, and for no other "
                f"agent, but got {actions!r}."
            )
        checked = {agent: self._vet(agent, actions[agent]) for agent in self._due}
        self._steps += 1
        self._length += 1
        return await self._play(functools.partial(self._game.step, checked))

    def end_episode(self) -> None:
        """Count the episode in play, if it has had a step. Only agents that took part count."""
        if self._length:
            by_policy = defaultdict(list)
            for agent, score in self._returns.items():
                by_policy[self._agent.policy_of(agent)].append(score)
            means = {policy: statistics.fmean(scores) for policy, scores in by_policy.items()}
            mean = statistics.fmean(self._returns.values() or [0])
            self._agent.episodes.append((mean, self._length, means))
        self.drop_episode()

    def drop_episode(self) -> None:
        self._due, self._length = None, 0
        self._returns.clear()

    async def _play(self, move: Any) -> Steps:
        try:
            news: News = await self._call(move)
            if cut := self._length == self.max_steps:
                news = await self._call(self._game.cut, news)
            steps = Steps({agent: self._read(agent, each) for agent, each in news.items()})
        except contract.Breach as breach:
            raise EnvError(f"{self.place()}: {breach}.") from None
        await self._film()
        self._agent.ended.update(agent for agent, step in steps.items() if step.done)
        self._due, steps.done = [a for a, x in steps.items() if not x.done], cut or self._game.over
        if steps.done:
            self.end_episode()
        return steps

    def _read(self, agent: Any, news: Any) -> Step:
        if agent not in self._readers:
            raise contract.Breach(f"agent {agent!r} has no policy: it is not in possible_agents")
        obs, reward, terminated, truncated, info = contract.read_step(news)
        try:
            reward = contract.read_reward(reward)
        except contract.Breach as breach:
            raise contract.Breach(f"for {agent}, {breach}") from None
        self._returns[agent] += reward
        reward *= self._scale
        reward = max(-1.0, min(reward, 1.0)) if self._clip else reward
        return Step(self._readers[agent](obs), reward, terminated, truncated, info)

    def _vet(self, agent: Any, action: Any) -> Any:
        if type(action) is int and fingerprint(action) == self._agent.issued.get(agent):
            return action
        space = self._agents[agent].action
        if (checked := contract.read_action(space, action)) is None:
            raise ValueError(f"{self.place()} was given {action!r} for {agent}, not in {space}.")
        return checked

"""Puts PettingZoo's parallel and turn-based envs behind one interface, `Game`. The actor of a
multi-agent env steps a Game, and hears only of the agents that must act or have just ended."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from asyncrl.data import Nest, Step
from asyncrl.envs.backends import AnyEnv
from asyncrl.envs.contract import Breach
from asyncrl.internals import rewards_since_last_turn

News = dict[Any, Step]
"""A step for each agent that must act or has just ended, with all it earned since its last one."""


def is_game(env: AnyEnv) -> bool:
    return callable(getattr(env, "observation_space", None)) and not hasattr(env, "num_envs")


def as_game(env: AnyEnv) -> "Game":
    return TurnBased(env) if hasattr(env, "agent_iter") else Parallel(env)


class Game:
    def __init__(self, env: AnyEnv) -> None:
        self.env = env
        self.playing: dict[Hashable, Nest] = {}
        """The last observation of each agent that has had one and has not ended."""

    @property
    def over(self) -> bool:
        raise NotImplementedError

    def reset(self, **arguments: object) -> News:
        raise NotImplementedError

    def step(self, actions: dict[Hashable, Nest]) -> News:
        raise NotImplementedError

    def cut(self, news: News) -> News:
        """Change the latest news so that every agent which has not terminated is truncated."""
        waiting = {agent: self._so_far(agent) for agent in self.playing if agent not in news}
        steps = (news | waiting).items()
        return {agent: x._replace(truncated=not x.terminated or x.truncated) for agent, x in steps}

    def _so_far(self, agent: Hashable) -> Step:
        raise NotImplementedError

    def _note(self, agent: Hashable, obs: Nest, done: bool) -> Nest:
        """Record and return the agent's observation. If it ends with none, its last one is used."""
        obs = self.playing.get(agent) if obs is None else obs
        if done:
            self.playing.pop(agent, None)
        else:
            self.playing[agent] = obs
        return obs


class Parallel(Game):
    @property
    def over(self) -> bool:
        return not self.playing and all(agent in self._ended for agent in self.env.agents)

    def reset(self, **arguments: object) -> News:
        self.playing, self._ended = {}, set[Hashable]()
        self._owed: defaultdict[Hashable, float] = defaultdict(float)
        result = self.env.reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise Breach("reset must return (observations, infos), each a dict by agent")
        return self._news(result[0], {}, {}, {}, result[1])

    def step(self, actions: dict[Hashable, Nest]) -> News:
        result = self.env.step(actions)
        if not (len(result) == 5 and all(hasattr(part, "get") for part in result)):
            raise Breach("step must return five dicts by agent")
        return self._news(*result)

    def _news(
        self, obs: Nest, rewards: Nest, terminated: Nest, truncated: Nest, info: Nest
    ) -> News:
        news, live = {}, self.env.agents
        for agent in rewards.keys() - self.playing.keys():
            ends = terminated.get(agent) or truncated.get(agent)
            if rewards[agent] and (ends or agent not in live):
                self._report_stray_reward(agent)
        for agent in dict.fromkeys([*self.playing, *live]):
            self._owed[agent] += rewards.get(agent, 0.0)
            ends, cut = terminated.get(agent, False), truncated.get(agent, False)
            cut = cut or (agent not in live and not ends)  # It left without saying why.
            if agent in self.playing if ends or cut else agent in obs:
                seen = self._note(agent, obs.get(agent), ends or cut)
                news[agent] = Step(seen, self._owed.pop(agent), ends, cut, info.get(agent, {}))
            if ends or cut:
                self._ended.add(agent)
        return news

    def _report_stray_reward(self, agent: Hashable) -> None:
        if agent not in self.env.possible_agents:
            raise Breach(f"step gave a reward to {agent!r}, which is not in possible_agents")
        warnings.warn(
            f"The env gave a reward to {agent} while it was not in play, so that reward is neither "
            "trained on nor scored. Give it by the step that ends the agent, or end the agent "
            "later.",
            stacklevel=1,
        )

    def _so_far(self, agent: Hashable) -> Step:
        return Step(self.playing[agent], self._owed.pop(agent, 0.0), False, False, {})


class TurnBased(Game):
    @property
    def over(self) -> bool:
        return not self.env.agents

    def reset(self, **arguments: object) -> News:
        self.playing = {}
        self.env.reset(**arguments)
        return self._news()

    def step(self, actions: dict[Hashable, Nest]) -> News:
        self.env.step(*actions.values())
        return self._news()

    def _news(self) -> News:
        """Advance to the next agent that must act. Agents that have ended are stepped with None."""
        news: News = {}
        while self.env.agents:
            agent = self.env.agent_selection
            obs, reward, terminated, truncated, info = self.env.last()
            if not (done := terminated or truncated) or agent not in news:
                obs = self._note(agent, copy.deepcopy(obs) if done else obs, done)
            if agent in news:
                raise Breach(f"{agent} has ended, but step(None) did not remove it")
            if obs is not None or not done:
                news[agent] = Step(obs, reward, terminated, truncated, info)
            if not done:
                break
            self.env.step(None)
        return news

    def _so_far(self, agent: Hashable) -> Step:
        env, reward = self.env, rewards_since_last_turn(self.env)[agent]
        return Step(env.observe(agent), reward, False, False, env.infos[agent])

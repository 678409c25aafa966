"""PettingZoo's parallel and turn-based envs behind one interface."""

import copy
import warnings
from collections import defaultdict
from typing import Any

from asyncrl.data import Nest
from asyncrl.envs.contract import Breach
from asyncrl.internals import rewards_since_last_turn

News = dict[Any, tuple[Any, Any, Any, Any, Any]]
"""For each agent that must act or has just ended: obs, reward, terminated, truncated and info.

The reward is all that the agent has earned since its last news.
"""


def is_game(env: Any) -> bool:
    return callable(getattr(env, "observation_space", None)) and not hasattr(env, "num_envs")


def as_game(env: Any) -> "Game":
    return TurnBased(env) if hasattr(env, "agent_iter") else Parallel(env)


class Game:
    def __init__(self, env: Any) -> None:
        self.env = env
        self.playing: dict[Any, Any] = {}
        """The last observation of each agent that has had one and has not ended."""

    @property
    def over(self) -> bool:
        raise NotImplementedError

    def reset(self, **arguments: Any) -> News:
        raise NotImplementedError

    def step(self, actions: dict[Any, Any]) -> News:
        raise NotImplementedError

    def cut(self, news: News) -> News:
        """The latest news, had it truncated every agent."""
        waiting = {agent: self._so_far(agent) for agent in self.playing if agent not in news}
        return {agent: (*x[:3], not x[2] or x[3], x[4]) for agent, x in (news | waiting).items()}

    def _so_far(self, agent: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def _note(self, agent: Any, obs: Nest, done: bool) -> Any:
        """Gives the observation. An agent that ends with none keeps its last."""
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

    def reset(self, **arguments: Any) -> News:
        self.playing, self._ended = {}, set[Any]()
        self._owed: defaultdict[Any, Any] = defaultdict(float)
        result = self.env.reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise Breach("reset must return (observations, infos), each a dict by agent")
        return self._news(result[0], {}, {}, {}, result[1])

    def step(self, actions: dict[Any, Any]) -> News:
        result = self.env.step(actions)
        if not (len(result) == 5 and all(hasattr(part, "get") for part in result)):
            raise Breach("step must return five dicts by agent")
        return self._news(*result)

    def _news(self, obs: Nest, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> News:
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
                news[agent] = seen, self._owed.pop(agent), ends, cut, infos.get(agent, {})
            if ends or cut:
                self._ended.add(agent)
        return news

    def _report_stray_reward(self, agent: Any) -> None:
        if agent not in self.env.possible_agents:
            raise Breach(f"step gave a reward to {agent!r}, which is not in possible_agents")
        warnings.warn(
            f"The env gave a reward to {agent} while it was not in play, so that reward is neither "
            "trained on nor scored. Give it by the step that ends the agent, or end the agent "
            "later.",
            stacklevel=1,
        )

    def _so_far(self, agent: Any) -> tuple[Any, ...]:
        return self.playing[agent], self._owed.pop(agent, 0.0), False, False, {}


class TurnBased(Game):
    @property
    def over(self) -> bool:
        return not self.env.agents

    def reset(self, **arguments: Any) -> News:
        self.playing = {}
        self.env.reset(**arguments)
        return self._news()

    def step(self, actions: dict[Any, Any]) -> News:
        self.env.step(*actions.values())
        return self._news()

    def _news(self) -> News:
        """Agents that have ended take their last, empty, turns here."""
        news: News = {}
        while self.env.agents:
            agent = self.env.agent_selection
            obs, reward, terminated, truncated, info = self.env.last()
            if not (done := terminated or truncated) or agent not in news:
                obs = self._note(agent, copy.deepcopy(obs) if done else obs, done)
            if agent in news:
                raise Breach(f"{agent} has ended, but step(None) did not remove it")
            if obs is not None or not done:
                news[agent] = obs, reward, terminated, truncated, info
            if not done:
                break
            self.env.step(None)
        return news

    def _so_far(self, agent: Any) -> tuple[Any, ...]:
        env, reward = self.env, rewards_since_last_turn(self.env)[agent]
        return env.observe(agent), reward, False, False, env.infos[agent]

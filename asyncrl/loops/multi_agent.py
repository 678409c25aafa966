"""The agent of a MultiAgentLoop: it plays all of the env's agents, each by its policy."""

import asyncio
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from asyncrl.data import Step
from asyncrl.errors import suggest
from asyncrl.loops.agent import MOST_UNOBSERVED, fingerprint, never_observed
from asyncrl.replay.fragments import Episode

if TYPE_CHECKING:
    from asyncrl.loops.batcher import Batcher
    from asyncrl.loops.crew import Scene
    from asyncrl.loops.feed import Feed

Seat = tuple[str, int]
"""A policy, and one of its lanes."""


class MultiAgent:
    """This one, for evaluation, stores nothing."""

    def __init__(self, scene: "Scene", batchers: dict[str, "Batcher"], number: int) -> None:
        self.issued: dict[Any, Any] = {}
        """The fingerprint of each agent's latest action in this episode."""
        self.episodes: list[Episode] = []
        self.ended: set[Any] = set()
        """The agents that the env has ended in this episode."""
        self._batchers = batchers
        self._lanes: dict[Any, dict[str, int]] = {agent: {} for agent in scene.source.agents}
        for policy, agents in scene.players.items():
            for place, agent in enumerate(agents):
                self._lanes[agent][policy] = number * len(agents) + place
        self._seats = {agent: next(iter(lanes.items())) for agent, lanes in self._lanes.items()}

    def policy_of(self, agent: Any) -> str:
        return self._seat(agent)[0]

    def assign(self, agent: Any, policy: str) -> None:
        """From now on `agent` is played by `policy`, whose `agents` must include it."""
        self._seat(agent)
        if policy not in (lanes := self._lanes[agent]):
            raise ValueError(f"No policy {policy!r} lists {agent}. {suggest(policy, lanes)}")
        if agent in self.issued:
            raise RuntimeError(f"{agent} has acted. Assign its policy at the start of an episode.")
        self._seats[agent] = policy, lanes[policy]

    async def act(self, steps: Mapping[Any, Step]) -> dict[Any, Any]:
        """An action for each agent whose step is not done."""
        return await self._request(self._show(steps), {})

    async def observe(
        self,
        actions: Mapping[Any, Any],
        steps: Mapping[Any, Step],
        extras: Mapping[Any, dict[str, Any]] | None = None,
    ) -> None:
        """Each step completes its agent's latest `act`, which in a turn-based env is an older one.

        `actions` are those just taken, and `extras` are by agent, for the agents in `steps`.
        """

    def start_episode(self) -> None:
        for agent in self.issued:
            policy, lane = self._seats[agent]
            self._batchers[policy].forget(lane)
        self.issued, self.ended = {}, set()

    def _seat(self, agent: Any) -> Seat:
        if agent not in self._seats:
            raise ValueError(f"The env has no agent {agent!r}. It has {list(self._seats)}.")
        return self._seats[agent]

    def _show(self, steps: Mapping[Any, Step]) -> dict[Any, Seat]:
        _check_steps(steps, "act")
        seats = {}
        for agent, step in steps.items():
            policy, lane = seat = self._seat(agent)
            if step.done:
                self._batchers[policy].forget(lane)  # It may join again.
            else:
                self._batchers[policy].show(lane, step)
                seats[agent] = seat
        return seats

    async def _request(self, seats: dict[Any, Seat], times: dict[Seat, int]) -> dict[Any, Any]:
        futures = [self._batchers[x[0]].request(x[1], times.get(x, 0)) for x in seats.values()]
        actions = dict(zip(seats, await asyncio.gather(*futures), strict=True))
        self.issued.update({agent: fingerprint(action) for agent, action in actions.items()})
        return actions


class TrainingMultiAgent(MultiAgent):
    """A fragment is whatever the agents complete in `rollout` steps of the env.

    It has one ticket for them all. With one each, an agent that had left would hold up the learner.
    """

    def __init__(self, scene: "Scene", batchers: dict[str, "Batcher"], number: int, feed: "Feed"):
        super().__init__(scene, batchers, number)
        self.stored = 0
        self._feed, self._tables = feed, feed.tables
        self._ticket: asyncio.Future[int] | None = None
        self._counts: dict[Seat, int] = {}
        """The completed steps of each seat in this fragment."""
        self._acted: dict[Any, Step] = {}
        self._unobserved = 0

    async def act(self, steps: Mapping[Any, Step]) -> dict[Any, Any]:
        seats = self._show(steps)
        self._unobserved += 1
        if self._unobserved > MOST_UNOBSERVED:
            raise never_observed()
        await self._hold_ticket()
        actions = await self._request(seats, self._counts)
        self._acted.update({a: steps[a] for a, seat in seats.items() if seat[0] in self._tables})
        return actions

    async def observe(
        self,
        actions: Mapping[Any, Any],
        steps: Mapping[Any, Step],
        extras: Mapping[Any, dict[str, Any]] | None = None,
    ) -> None:
        _check_steps(steps, "observe")
        if odd := [agent for agent in extras or () if agent not in steps]:
            raise ValueError(f"extras go by the agents in steps, {list(steps)}, not by {odd[0]!r}.")
        ticket = await self._hold_ticket()
        for agent, action in actions.items():
            if agent in self._acted and fingerprint(action) != self.issued[agent]:
                policy, lane = seat = self._seats[agent]
                self._tables[policy].replace_action(self._counts.get(seat, 0), lane, action)
        for agent, step in steps.items():
            if step is (acted := self._acted.pop(agent, None)):
                raise ValueError("agent.observe needs the steps that self.step returned.")
            if acted:
                policy, lane = seat = self._seats[agent]
                t = self._counts.get(seat, 0)
                self._tables[policy].complete(t, lane, step, extras and extras.get(agent))
                self._counts[seat] = t + 1
        self.stored, self._unobserved = self.stored + 1, 0
        if self.stored % self._feed.rollout == 0:
            self._hand_over(ticket)

    def start_episode(self) -> None:
        for agent in self.issued:
            policy, lane = seat = self._seats[agent]
            if count := self._counts.get(seat):
                self._tables[policy].cut(count - 1, lane)
        if self._acted.keys() & self.ended:
            message = "An agent's last step never reached agent.observe, so its reward is lost."
            warnings.warn(f"{message} Give observe every step, done or not.", stacklevel=1)
        self._acted = {}
        super().start_episode()

    async def _hold_ticket(self) -> int:
        ticket = self._ticket = self._ticket or self._feed.ask()
        return ticket.result() if ticket.done() else await self._feed.wait(ticket)

    def _hand_over(self, ticket: int) -> None:
        counts: dict[str, dict[int, int]] = {}
        for (policy, lane), count in self._counts.items():
            counts.setdefault(policy, {})[lane] = count
        rows = {policy: self._tables[policy].remove_rows(x) for policy, x in counts.items()}
        self._feed.ship([rows], ticket, self.episodes)
        self._counts, self._ticket, self.episodes = {}, self._feed.ask(), []


def _check_steps(steps: Any, method: str) -> None:
    if not (isinstance(steps, Mapping) and all(isinstance(x, Step) for x in steps.values())):
        raise TypeError(f"agent.{method} takes a dict of Steps by agent, but got {steps!r:.80}.")

"""What is behind a `MultiAgentLoop`: its agent, which plays every seat, and its stepper.

A *seat* is a policy, with the slot in that policy's arrays that one agent of the env has.
"""

import asyncio
import functools
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from asyncrl.actors.agent import AgentCore, fingerprint
from asyncrl.actors.call_order import refuse_late_observe, refuse_observe
from asyncrl.actors.inference_client import InferenceClient
from asyncrl.actors.opponents import Opponents, Pool
from asyncrl.actors.rollout_buffer import MOST_EXTRA_STEPS
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.stepper import Options, Stepper
from asyncrl.data import Nest, Step, Steps
from asyncrl.envs import contract, info
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.games import News, as_game
from asyncrl.envs.keys import with_state
from asyncrl.errors import suggest
from asyncrl.records import Episode
from asyncrl.replay.ragged import RaggedSteps


class MultiAgent(AgentCore):
    """A fragment is whatever the agents complete in `rollout` steps of the env.

    It has one ticket for them all. With one each, an agent that had left would hold up the learner.

    In a turn-based game a move is complete only at its agent's next turn, and in the next fragment
    it would be too old. So a fragment goes on until no move waits, and the next is shorter by as
    much. If that takes over `MOST_EXTRA_STEPS`, the moves that wait are not trained on.
    """

    def __init__(self, opponents: Opponents, spec: ActorSpec, *args: Any) -> None:
        super().__init__(spec, *args)
        self.issued, self._acted, self._trained = {}, {}, spec.trained
        self._opponents, self._pool = opponents, Pool()
        """The pool is the one published with the fragment's weights, so that a run repeats."""
        self._own = spec.models.keys()
        self.ended: set[Hashable] = set()
        """The agents that the env has ended in this episode."""
        self._slots: dict[Hashable, dict[str, int]] = {agent: {} for agent in spec.source.agents}
        for policy, agents in spec.players.items():
            for place, agent in enumerate(agents):
                self._slots[agent][policy] = self._slot * len(agents) + place
        self._seats = {agent: next(iter(slots.items())) for agent, slots in self._slots.items()}
        """The policy that plays each agent, and its slot there."""
        self._counts: dict[tuple[str, int], int] = {}
        """The completed steps of each seat in this fragment."""
        self._proposed: dict[Hashable, tuple[Step, bool]] = {}
        """Each agent's latest act until it is played, and whether it is in the spare row."""
        self._played: dict[Hashable, object] = {}
        """What was issued for each agent's latest move."""
        self._moved: set[Hashable] = set()
        """The agents that have played a move since the latest `observe`."""
        self._uncommitted: set[Hashable] = set()
        """The agents whose latest act has been played, and has not yet moved their state on."""
        self._due, self._bounds_lag = self._rollout, spec.bounds_lag

    def policy_of(self, agent: Hashable) -> str:
        return self._seat(agent)[0]

    def policies_for(self, agent: Hashable) -> list[str]:
        return list(self._choices(agent))

    def assign(self, agent: Hashable, policy: str) -> None:
        if policy not in (slots := self._choices(agent)):
            raise ValueError(f"No policy {policy!r} lists {agent}. {suggest(policy, slots)}")
        if agent in self.issued:
            raise RuntimeError(f"{agent} has acted. Assign its policy at the start of an episode.")
        self._seats[agent] = policy, slots[policy]
        if policy not in self._slots[agent]:
            self._clients[policy] = self._pool[policy].client
        for idle in self._clients.keys() - self._own - {name for name, _ in self._seats.values()}:
            del self._clients[idle]

    async def prepare(self) -> None:
        await self._hold_ticket()

    async def _hold_ticket(self) -> None:
        fresh = self._ticket is None
        await super()._hold_ticket()
        if fresh and self._sender:
            self._pool = self._opponents.at(self._moment[0] if self._moment else None)

    def _client_of(self, policy: str | None) -> InferenceClient:
        pool = self._pool if self._sender else self._opponents.at(None)
        return pool[policy].client if policy in pool else super()._client_of(policy)

    def _with_memory(self, inputs: dict[str, Nest]) -> dict[str, Nest]:
        """A question is no one agent's, so it has no recurrent state unless the Loop gives one."""
        return inputs

    def _choices(self, agent: Hashable) -> dict[str, int]:
        """The agent's slot in each policy that can play it."""
        self._seat(agent)
        self._pool = self._pool if self._sender else self._opponents.at(None)
        able = {name: x.agents for name, x in self._pool.items() if agent in x.agents}
        added = {name: self._slot * len(x) + x.index(agent) for name, x in able.items()}
        return self._slots[agent] | added

    async def _act(self, steps: Mapping[Hashable, Step]) -> dict[Hashable, Nest]:
        _check_steps(steps, "act")
        seats = {}
        for agent, step in steps.items():
            policy, slot = seat = self._seat(agent)
            if not step.done:
                self._clients[policy].set_inputs(slot, step)
                self._proposed.pop(agent, None)
                self._uncommitted.discard(agent)
                seats[agent] = seat
        self._count_unobserved()
        await self._hold_ticket()
        if self._moment:
            moment = self._take_moment(self._moment)
            for policy, slot in seats.values():
                self._clients[policy].moments[slot] = moment
        asked = [self._clients[x[0]].request(x[1], self._row(a)) for a, x in seats.items()]
        actions = dict(zip(seats, await asyncio.gather(*asked), strict=True))
        self.issued.update({agent: fingerprint(action) for agent, action in actions.items()})
        self._proposed.update({agent: (steps[agent], agent in self._acted) for agent in seats})
        return actions

    def _row(self, agent: Hashable) -> int:
        """An act that may only be looking ahead must not overwrite a move that still waits."""
        seat = self._seats[agent]
        waits = agent in self._acted
        return self._buffers[seat[0]].spare_row if waits else self._counts.get(seat, 0)

    def play(self, agents: Iterable[Hashable]) -> None:
        """These agents' latest acts are now moves, which their next observed steps complete."""
        for agent in (agent for agent in agents if agent in self._proposed):
            (step, spare), seat = self._proposed.pop(agent), self._seats[agent]
            if spare:
                self._buffers[seat[0]].take_spare(self._counts.get(seat, 0), seat[1])
            if seat[0] in self._buffers:
                self._acted[agent], self._played[agent] = step, self.issued[agent]
            self._moved.add(agent)
            self._uncommitted.add(agent)
            if not (self._observes and seat[0] in self._trained):
                self._commit([agent])

    def forget(self, agents: Iterable[Hashable]) -> None:
        """These agents' episodes are over, though they may join again."""
        for policy, slot in map(self._seat, agents):
            self._clients[policy].forget(slot)

    def _commit(self, agents: Iterable[Hashable]) -> None:
        for agent in self._uncommitted.intersection(agents):
            policy, slot = self._seats[agent]
            self._clients[policy].commit(slot)
            self._uncommitted.remove(agent)

    async def observe(
        self,
        actions: Mapping[Hashable, Nest],
        steps: Mapping[Hashable, Step],
        extras: Mapping[Hashable, dict[str, Nest]] | None = None,
    ) -> None:
        _check_steps(steps, "observe")
        if self._sender and self._moved.intersection(self._proposed, actions):
            refuse_late_observe()
        self.play(actions)
        self._commit([*actions, *steps])
        self._proposed, self._moved = {}, set()
        self.forget(agent for agent, step in steps.items() if step.done)
        if self._sender is None:
            self._observes = True
            return
        if odd := [agent for agent in extras or () if agent not in steps]:
            raise ValueError(f"extras go by the agents in steps, {list(steps)}, not by {odd[0]!r}.")
        await self._hold_ticket()
        for agent, action in actions.items():
            if agent in self._acted and fingerprint(action) != self._played[agent]:
                policy, slot = seat = self._seats[agent]
                self._buffers[policy].replace_action(self._counts.get(seat, 0), slot, action)
        for agent, step in steps.items():
            if step is (acted := self._acted.pop(agent, None)):
                refuse_observe(acted)
            if acted:
                policy, slot = seat = self._seats[agent]
                t = self._counts.get(seat, 0)
                self._buffers[policy].complete(t, slot, step, extras and extras.get(agent))
                self._counts[seat] = t + 1
        self.stored, self._t, self._unobserved = self.stored + 1, self._t + 1, 0
        if self._bounds_lag and self._t >= self._due + MOST_EXTRA_STEPS:
            for agent in self._acted:
                warnings.warn(
                    f"A move of {agent} waited over {MOST_EXTRA_STEPS} steps past its fragment for "
                    "its next turn, so neither it nor its reward is trained on. Raise "
                    "algo.rollout, or use an off-policy algorithm.",
                    stacklevel=1,
                )
            self._acted = {}
        self._hand_over_if_due()

    def start_episode(self) -> None:
        for policy, slot in (self._seats[agent] for agent in self.issued):
            self._clients[policy].forget(slot)
            if count := self._counts.get((policy, slot)):
                self._buffers[policy].cut(count - 1, slot)
        if self._acted.keys() & self.ended:
            message = "An agent's last step never reached agent.observe, so its reward is lost."
            warnings.warn(f"{message} Give observe every step, done or not.", stacklevel=1)
        self.issued, self.ended, self._acted = {}, set(), {}
        self._proposed, self._moved, self._uncommitted = {}, set(), set()
        self._hand_over_if_due()

    def _hand_over_if_due(self) -> None:
        if self._t < max(self._due, 1) or (self._acted and self._bounds_lag):
            return
        counts: dict[str, dict[int, int]] = {}
        for (policy, slot), count in self._counts.items():
            counts.setdefault(policy, {})[slot] = count
        rows = {policy: self._buffers[policy].remove_rows(x) for policy, x in counts.items()}
        self._counts, self._due = {}, max(self._rollout - (self._t - self._due), 0)
        self._hand_over([RaggedSteps(self._t, rows)])

    def _seat(self, agent: Hashable) -> tuple[str, int]:
        if agent not in self._seats:
            raise ValueError(f"The env has no agent {agent!r}. It has {list(self._seats)}.")
        return self._seats[agent]


def _check_steps(steps: object, method: str) -> None:
    if not (isinstance(steps, Mapping) and all(isinstance(x, Step) for x in steps.values())):
        raise TypeError(f"agent.{method} takes a dict of Steps by agent, but got {steps!r:.80}.")


class MultiStepper(Stepper[MultiAgent]):
    def __init__(self, spec: ActorSpec, *args: Any) -> None:
        super().__init__(spec, *args)
        self._trained = spec.trained

    async def open(self, request: EnvRequest) -> None:
        await super().open(request)
        self._game, self._agents = as_game(self.env), self._source.agents
        self._readers = {
            agent: contract.reader(spaces.observation, f"the obs of {agent}")
            for agent, spaces in self._agents.items()
        }
        own = {agent: self.env.observation_space(agent) for agent in self._agents}
        self._with_state = {k: x for k, x in own.items() if self._source.keys.adds_state(x)}
        self._returns: defaultdict[Hashable, float] = defaultdict(float)
        self._outcomes: dict[Hashable, info.Outcome] = {}
        """The last `info` of each agent that has ended."""
        self._latest: Mapping[Hashable, Step] = {}
        self._length = 0
        self._due: list[Hashable] | None = None

    async def reset(self, seed: int | None, options: Options) -> Steps:
        self._go_on()
        self._choose_seed(seed)
        self.end_episode()
        self._agent.start_episode()
        given, self.seed = self._reset_arguments(options), None
        return await self._play(functools.partial(self._game.reset, **given))

    async def step(self, actions: Mapping[Hashable, Nest]) -> Steps:
        if self._due is None:
            raise RuntimeError("No episode is in play. Call `await self.reset()` before a step.")
        if not isinstance(actions, Mapping) or actions.keys() != set(self._due):
            raise ValueError(
                f"self.step needs a dict with an action for each of {self._due}, and for no other "
                f"agent, but got {actions!r}."
            )
        checked = {agent: self._vet(agent, actions[agent]) for agent in self._due}
        self._agent.play(self._due)
        self.steps += 1
        self._length += 1
        return await self._play(functools.partial(self._game.step, checked))

    def end_episode(self, by_itself: bool = False) -> None:
        """Count the episode in play, if it has had a step.

        Its score is that of the agents who took part and whose policies are trained.
        """
        if self._length:
            by_policy = defaultdict(list)
            for agent, score in self._returns.items():
                by_policy[self._agent.policy_of(agent)].append(score)
            means = {policy: statistics.fmean(scores) for policy, scores in by_policy.items()}
            trained = [x for k, scores in by_policy.items() if k in self._trained for x in scores]
            mean = statistics.fmean(trained or self._returns.values() or [0])
            self._note_outcomes(x for x, step in self._latest.items() if not step.done)
            outcomes = self._outcomes.items()
            outcome = info.mean(x for k, x in outcomes if self._agent.policy_of(k) in self._trained)
            self._agent.episodes.append(Episode(mean, self._length, means, outcome))
            self.ended_by_itself = by_itself
        self.drop_episode()

    def drop_episode(self) -> None:
        self._due, self._length = None, 0
        self._returns.clear()
        self._outcomes.clear()

    def _note_outcomes(self, agents: Iterable[Hashable]) -> None:
        for agent in agents:
            self._outcomes[agent] = info.read(self._latest[agent].info, self._info_keys)

    async def _play(self, move: Callable[[], News]) -> Steps:
        try:
            news: News = await self._call(move)
            if cut := self._length == self.max_steps:
                news = await self._call(self._game.cut, news)
            state = await self._call(self.env.state) if self._with_state else None
            steps = Steps({agent: self._read(agent, each, state) for agent, each in news.items()})
        except contract.Breach as breach:
            raise self._breach(f"{self.place()}: {breach}.") from None
        await self._film()
        self._latest = steps
        if ended := [agent for agent, step in steps.items() if step.done]:
            self._agent.ended.update(ended)
            self._agent.forget(ended)
            self._note_outcomes(ended)
        self._due, steps.done = [a for a, x in steps.items() if not x.done], cut or self._game.over
        if steps.done:
            self.end_episode(self._game.over or self._length == self._own_limit)
        return steps

    def _read(self, agent: Hashable, news: object, state: Nest) -> Step:
        if agent not in self._readers:
            raise contract.Breach(f"agent {agent!r} has no policy: it is not in possible_agents")
        obs, reward, terminated, truncated, own = contract.read_step(news)
        try:
            reward = contract.read_reward(reward)
        except contract.Breach as breach:
            raise contract.Breach(f"for {agent}, {breach}") from None
        self._returns[agent] += reward
        if agent in self._with_state:
            obs = with_state(self._with_state[agent], obs, state)
        return Step(self._readers[agent](obs), self._shaped(reward), terminated, truncated, own)

    def _vet(self, agent: Hashable, action: Nest) -> Nest:
        if type(action) is int and fingerprint(action) == self._agent.issued.get(agent):
            return action
        return self._checked_action(self._agents[agent].action, action)

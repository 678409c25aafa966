"""What is behind a `Loop`: its agent, which fills fragments, and its stepper, which calls the env.

Both run at every step of every env, so they avoid calls and objects where they can.
"""

import asyncio
import copy
import functools
from collections.abc import Mapping
from math import isfinite
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.utils.env_checker import data_equivalence
from numpy import ndarray  # Read at every step, and numpy's attributes are slow to look up.

from asyncrl.actors.agent import AgentCore, fingerprint
from asyncrl.actors.fragment_end import FragmentEnd
from asyncrl.actors.rollout_buffer import RolloutBuffer
from asyncrl.actors.stepper import Options, Stepper
from asyncrl.data import DEFAULT_MODULE, Nest, Step, map_nest
from asyncrl.envs import contract, masks
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.info import read as read_info
from asyncrl.errors import EnvError
from asyncrl.records import Episode

_NO_ACTION = object()
_BOOLS = {True: True, False: False}
_new_tuple = tuple.__new__  # Twice as quick as calling Step.


class SingleAgent(AgentCore):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._latest: Step | None = None
        """The last observed step, while its episode goes on."""
        self._from_store = False
        """Whether `store` gave the latest step, which the next one then need not follow on from."""
        if self._sender:
            self._buffer: RolloutBuffer = self._buffers[DEFAULT_MODULE]
            self._rewards = self._buffer.steps["reward"][:, self._slot]
            self._end = FragmentEnd(self._buffer, self._slot)

    async def act(self, step: Step) -> Nest:
        """It takes its own turn, since a second coroutine would cost a call and a resumption."""
        if self._busy:
            await self._wait_for_turn()
        self._busy, client, slot = True, self._client, self._slot
        try:
            client.set_inputs(slot, step)
            if self._acted is not None:
                self._drop_unobserved_act()
            self.stepped = False
            if self._t == self._rollout:
                self._close_fragment(step)
            if self._ticket is None or self._t == self._rollout - 1:
                await self._hold_ticket()
            if self._moment:
                client.moments[slot] = self._take_moment(self._moment)
            while pending := client.join_next_pass(slot, self._t):
                await pending
                if (action := pending.actions.get(slot)) is not None:
                    break
                if pending.error:
                    raise pending.error
            else:
                action = await client.request(slot, self._t)
        finally:
            self._busy = False
            if self._turn:
                self._turn.set()
        self.issued = action if type(action) is int else fingerprint(action)
        self._acted = step
        return action

    async def observe(
        self, action: Nest, step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        if self._client.remembers:
            self._client.commit(self._slot)
        if self._sender is None:
            self._observes = True
            return
        if self._acted is None or step is self._acted or self._overtaken or self._from_store:
            acted = self._begin_observe(step)
            if self._from_store:
                self._cut_unless_followed_by(acted)
        self._acted, self._unobserved = None, 0  # This is all that the usual step needs of it.
        if action is not self.issued and fingerprint(action) != self.issued:
            self._buffer.replace_action(self._t, self._slot, action)
        self._rewards[self._t] = step.reward
        if extras:
            self._buffer.add_extras(self._slot, extras)
        if self._spec.info_packer:
            self._buffer.set_info(self._t, self._slot, self._spec.info_packer.pack(step.info))
        self._t += 1
        self.stored += 1
        if self._t == self._rollout or self._end.watching:
            self._end.observe(self._t - 1, step)
        if step.terminated or step.truncated:
            self._end_episode(step)
        else:
            self._latest = step

    async def _store(self, step: Step, action: Nest, next_step: Step, extras: Nest) -> None:
        self._begin_store(step, next_step)
        self._client.set_inputs(self._slot, step)
        self._cut_unless_followed_by(step)
        if self._t == self._rollout:
            self._close_fragment(None)
        await self._hold_ticket()
        assert self._ticket
        outputs = self._buffer.blank_outputs(1, self._ticket.version)
        self._client.skip_pass(self._slot, self._t, outputs)
        self.issued = _NO_ACTION
        await self.observe(action, next_step, extras)
        self._from_store = True

    def start_episode(self) -> None:
        super().start_episode()
        self._acted, self._overtaken = None, False
        if self._sender:
            self._end.cut()
        if self._latest is not None:
            self._end_episode(self._latest._replace(truncated=True))

    def _drop_unobserved_act(self) -> None:
        """A new `act` overwrites the last one's row, even if it is then cancelled."""
        self._acted = None
        self._count_unobserved()
        if self._sender:
            self._end.looks_ahead = True
            self._overtaken |= self.stepped
        elif self.stepped and not self._observes:
            self._client.commit(self._slot)

    def _close_early(self) -> None:
        if not self._end.needs_next_act:
            self._close_fragment(None)

    def _close_fragment(self, step: Step | None) -> None:
        self._end.close(step)
        self._latest = None
        self._hand_over([self._slot])

    def _cut_unless_followed_by(self, step: Step) -> None:
        """Truncate the last stored step, unless it led to `step`."""
        self._from_store, latest = False, self._latest
        self._end.cut()
        if (
            latest is not None
            and latest is not step
            and not data_equivalence(latest.obs, step.obs, exact=True)
        ):
            self._end_episode(latest._replace(truncated=True))

    def _end_episode(self, step: Step) -> None:
        self._latest, t = None, self._t - 1
        self._buffer.steps["terminated"][t, self._slot] = step.terminated
        self._buffer.steps["truncated"][t, self._slot] = step.truncated
        self._buffer.set_next(t, self._slot, step)
        if self._t == self._rollout:
            self._hand_over([self._slot])


class SingleStepper(Stepper[SingleAgent]):
    async def open(self, request: EnvRequest) -> None:
        await super().open(request)
        self._running_loop = asyncio.get_running_loop()
        self._read_obs = contract.reader(self._spaces.observation, "obs")
        self._adjusts = request.render or self._clip or self._life_terminal or self._scale != 1
        space: Any = self._spaces.action
        self._action_dtype = space.dtype
        as_numpy = self._source.backend.prefers_numpy and isinstance(space, Discrete)
        self._choices = list(np.arange(space.n)) if as_numpy else []
        self._return, self._length, self._lives = 0.0, 0, 0
        self._playing = False
        self._info: Any = None
        self._next_life: Step | None = None

    async def reset(self, seed: int | None, options: Options) -> Step:
        self._go_on()
        self._choose_seed(seed)
        self.end_episode()
        self._agent.start_episode()
        # A new life goes on with the same game, so a seed waits for the next reset of the env.
        step, self._next_life = self._next_life or await self._reset_env(options), None
        self._playing = True
        return step

    async def step(self, action: Nest) -> Step:
        if not self._playing:
            raise RuntimeError("No episode is in play. Call `await self.reset()` before a step.")
        if type(action) is not int or action != self._agent.issued:
            action = self._vet(action)
        elif self._choices:
            action = self._choices[action]
        self.steps += 1
        self._agent.stepped = True
        if self._thread or self._own_loop is None:
            result = await self._call(self.env.step, action)
        else:  # What `_call` does, without its cost for the usual env.
            self.calls += 1
            began = perf_counter()
            try:
                result = self._own_loop.call_from(self._running_loop, self.env.step, action)
            except (Exception, SystemExit) as error:
                self._blame(error)
                raise
            finally:
                self.calls += 1
            self._stopwatch.seconds["env"] += perf_counter() - began
            if type(result) is not tuple:
                result = await self._call(lambda: result)
        step = self._check_and_score(result)
        return await self._adjust(step) if self._adjusts else step

    def end_episode(self, by_itself: bool = False) -> None:
        """Count the episode in play, if it has had a step and its game is not going on."""
        self._playing = False
        if self._length and not self._next_life:
            outcome = read_info(self._info, self._info_keys)
            self._agent.episodes.append(Episode(self._return, self._length, {}, outcome))
            self._return, self._length, self.ended_by_itself = 0.0, 0, by_itself

    def drop_episode(self) -> None:
        self._return, self._length, self._playing, self._next_life = 0.0, 0, False, None
        if self._scorekeeper:
            self._scorekeeper.take()

    def _check_and_score(self, result: Any) -> Step:
        """A checked copy of the env's answer, which goes into the score."""
        try:
            try:
                obs, reward, terminated, truncated, info = result
                terminated, truncated = _BOOLS[terminated], _BOOLS[truncated]
            except (TypeError, ValueError, KeyError):
                obs, reward, terminated, truncated, info = contract.read_step(result)
            obs = self._read_obs(obs)
            usual = isinstance(reward, float) and isfinite(reward)  # numpy's float64 is a float.
            reward = float(reward) if usual else contract.read_reward(reward)
        except contract.Breach as breach:
            raise self._breach(f"{self.place()}: {breach}.") from None
        self._return += self._scorekeeper.take() if self._scorekeeper else reward
        self._length += 1
        if info:
            info = masks.with_own_mask(copy.deepcopy(info) if self._packs_info else info)
        self._info = info  # The Loop may make this step the last.
        if (cut := self._length == self.max_steps) or terminated or truncated:
            self.end_episode(terminated or truncated or self._length == self._own_limit)
            truncated = truncated or cut
        return _new_tuple(Step, (obs, reward, terminated, truncated, info))

    async def _reset_env(self, options: Options) -> Step:
        given = self._reset_arguments(options)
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
            step = Step(
                self._read_obs(result[0]), 0.0, False, False, masks.with_own_mask(result[1])
            )
        except contract.Breach as breach:
            raise self._breach(f"{self.place()}, on reset: {breach}.") from None
        self._lives = step.info.get("lives", 0)
        await self._film()
        return step

    async def _adjust(self, step: Step) -> Step:
        await self._film()
        step = step._replace(reward=self._shaped(step.reward))
        if self._life_terminal:
            lives, self._lives = self._lives, self._lives_in(step.info)
            if self._lives < lives and not step.done:
                self._next_life = Step(copy.deepcopy(step.obs), 0.0, False, False, step.info)
                self._playing = False
                return step._replace(terminated=True)
        return step

    def _vet(self, action: Nest) -> Nest:
        """Check that the space contains the action, and give a copy that the env may change."""
        if type(action) is ndarray:
            if action.dtype == self._action_dtype and action.tolist() == self._agent.issued:
                return action.copy()
        elif isinstance(action, dict | tuple) and fingerprint(action) == self._agent.issued:
            return map_nest(copy.copy, action)
        return self._checked_action(self._spaces.action, action)

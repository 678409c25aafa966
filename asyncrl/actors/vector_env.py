"""What is behind a `VectorLoop`: its agent, which fills fragments, and its stepper of the envs."""

import asyncio
import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from asyncrl.actors.agent import AgentCore, check_can_store, refuse_late_observe, refuse_observe
from asyncrl.actors.fragment_end import FragmentEnd
from asyncrl.actors.rollout_buffer import RolloutBuffer
from asyncrl.actors.stepper import Options, Stepper
from asyncrl.data import DEFAULT_MODULE, Nest, Step, assign, leaves, map_nest, take
from asyncrl.envs import contract
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.info import info_of_row, keys_in, read_row
from asyncrl.envs.pools import Pool
from asyncrl.envs.wrapper_state import WrapperState
from asyncrl.records import Episode


class VectorAgent(AgentCore):
    """The envs keep in step, so a step that only reset its env is stored as not `valid`."""

    restarted = False
    """Whether `restart` has been called since the latest `act`."""
    _ended: np.ndarray
    _from_store = False
    """Whether `store` gave the latest step, which the next one then need not follow on from."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._rows: list[int] = []
        """The env of each of `episodes`."""
        self._latest: Step | None = None
        """The last observed step, while its fragment is here."""
        self._unobserved_ends: Nest = False
        """The envs whose episodes have ended since then."""
        if self._sender:
            self._buffer: RolloutBuffer = self._buffers[DEFAULT_MODULE]
            self._end = FragmentEnd(self._buffer, self._slot)

    def add_episode(self, row: int, episode: Episode) -> None:
        """Episodes are kept in the order of their envs, as single envs would report them."""
        self.episodes.insert(place := bisect.bisect(self._rows, row), episode)
        self._rows.insert(place, row)

    async def _act(self, step: Step) -> Nest:
        slots = self._slot
        self._client.show_rows(slots, step)
        if self._sender and self._acted is not None:
            self._end.looks_ahead = True
            self._overtaken |= self.stepped
        self._acted, self.stepped = None, False
        self._count_unobserved()
        if self._sender and self._unobserved_ends is not False:
            self._truncate(self._unobserved_ends)
        if self._t == self._rollout:
            self._close_fragment(step)
        await self._hold_ticket()
        if self._moment:
            self._client.moments[slots.start] = self._take_moment(self._moment)
        action = await self._client.request_rows(slots, self._t)
        self._acted, self.issued, self.restarted = step, map_nest(np.copy, action), False
        return action

    async def observe(
        self, action: Nest, step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        self._client.commit(self._slot)
        if self._sender is None:
            self._observes = True
            return
        if self._acted is None or step is self._acted:
            refuse_observe(self._acted)
        if self._overtaken and not self.stepped:
            refuse_late_observe()
        if self._from_store:
            self._cut_unless_followed_by(self._acted)
        shown, self._acted, self._unobserved, self._overtaken = self._acted, None, 0, False
        buffer, here, idle = self._buffer, (self._t, self._slot), shown.done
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
            buffer.add_extras(self._slot.start, extras, rows=len(idle))
        if self._spec.info_packer:
            infos = (info_of_row(step.info, row, done) for row, done in enumerate(step.done))
            buffer.set_info(*here, np.stack(list(map(self._spec.info_packer.pack, infos))))
        if self._t == self._rollout - 1 or self._end.watching:
            self._end.observe(self._t, _going_on(step), ~self._ended)
        self._latest, self._unobserved_ends = step, False
        self._t += 1
        self.stored += 1

    async def store(  # type: ignore[override]
        self, step: Step, action: Nest, next_step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        if not self._sender:
            return
        check_can_store(self._spec)
        self._client.show_rows(self._slot, step)
        self._cut_unless_followed_by(step)
        if self._t == self._rollout:
            self._close_fragment(None)
        await self._hold_ticket()
        assert self._ticket
        outputs = self._buffer.blank_outputs(len(step.done), self._ticket.version)
        self._client.skip_pass(self._slot, self._t, outputs)
        self._acted, self.issued, self._overtaken, self.restarted = step, {}, False, False
        await self.observe(action, next_step, extras)
        self._from_store = True

    def forget(self, rows: np.ndarray) -> None:
        """Called after each step, with the envs whose next `act` starts afresh."""
        if not self._observes:
            self._client.commit(self._slot)
        self._client.forget(self._slot.start + np.flatnonzero(rows))
        self._unobserved_ends, self.stepped = rows | self._unobserved_ends, True

    def _close_fragment(self, step: Step | None) -> None:
        if self._unobserved_ends is not False:
            self._truncate(self._unobserved_ends)
        self._end.close(step and _going_on(step))
        self._rows, self._latest = [], None
        self._hand_over(range(self._slot.start, self._slot.stop))

    def _cut_unless_followed_by(self, step: Step) -> None:
        """In each env where `step` is not where the last stored step led, that one is the last."""
        self._from_store, self._unobserved_ends = False, False
        self._end.cut()
        if self._latest is not None:
            self._truncate(rows_that_differ(self._latest.obs, step.obs))

    def _truncate(self, rows: np.ndarray) -> None:
        """Those envs' last observed steps must not lead on into their next episodes."""
        self._unobserved_ends = False
        if not rows.any():
            return
        self._end.cut()
        if self._latest is not None:
            rows = rows & ~self._ended
            self._buffer.steps["truncated"][self._t - 1, self._slot] |= rows
            self._buffer.set_next(self._t - 1, self._slot, _going_on(self._latest), rows)

    def has_issued(self, action: Nest) -> bool:
        ours, theirs = (dict(leaves(nest)) for nest in (self.issued, action))
        same_form = ours.keys() == theirs.keys()
        return same_form and all(np.array_equal(ours[key], theirs[key]) for key in ours)


def rows_that_differ(first: Nest, second: Nest) -> Nest:
    """A bool for each row of two nests of arrays, or of tensors."""
    unequal = map_nest(lambda x, y: (x != y).reshape(len(x), -1).any(1), first, second)
    return sum(rows for _, rows in leaves(unequal)) > 0


def _going_on(step: Step) -> Step:
    """The step without what a same-step env says of its finished episodes."""
    return step._replace(info={k: x for k, x in (step.info or {}).items() if k != "final_info"})


class Phases:
    """Checks that a VectorLoop calls `reset` once, and then `step` and `restart` in turn."""

    due = "reset"

    def enter(self, phase: str) -> None:
        if phase != self.due:
            raise RuntimeError(
                f"A VectorLoop called self.{phase} where self.{self.due} is due. "
                "It calls reset once, and then step and restart in turn."
            )
        self.due = "restart" if phase == "step" else "step"


class Scores:
    """The return and the length of the episode that each env of a vector is playing."""

    def __init__(self, width: int) -> None:
        self._returns, self._lengths = np.zeros(width), np.zeros(width, int)

    def add(
        self, reward: np.ndarray, played: np.ndarray, over: np.ndarray, limit: int | None = None
    ) -> list[tuple[int, Episode]]:
        """Count one step. Each episode that is `over` or at the `limit` comes back with its row."""
        self._returns += reward
        self._lengths += played
        (rows,) = (over | (self._lengths == limit) if limit else over).nonzero()
        if not len(rows):
            return []
        episodes = map(Episode, self._returns[rows].tolist(), self._lengths[rows].tolist())
        self._returns[rows] = self._lengths[rows] = 0
        return list(zip(rows.tolist(), episodes, strict=True))


class VectorStepper(Stepper[VectorAgent]):
    def make_pools(self, request: EnvRequest, groups: int) -> list[Pool]:
        """Make the envs of all the steppers of the process, which may share one envpool."""
        return self._plainly(self._source.make_pools, request, groups)

    def adopt(self, pool: Pool, index: int) -> None:
        self.env, self._pool, self._index = pool.env, pool, index
        self._check_spaces()
        pool.space = self._spaces.observation
        self.wrappers = WrapperState(self.env)
        self.on_episode: Callable[..., None] = self._agent.add_episode
        width = (pool.width,)
        self._read_obs = contract.reader(self._spaces.observation, "obs", width)
        self._scores = Scores(pool.width)
        self._lives = np.zeros(width, int)
        self._resetting = np.zeros(width, bool)  # The rows whose next step only resets.
        self._over = np.zeros(width, bool)  # Those whose episode really ended in the last step.
        self._phases = Phases()

    async def reset(self, seed: int | None, options: Options) -> Step:
        self._enter("reset")
        self._choose_seed(seed)
        if not self._pool.takes_seed and (seed is not None or options is not None):
            raise ValueError("envpool takes no seed or options in reset. Use env.backend=vector.")
        obs, info = await self._call(self._pool.reset, self.seed, options)
        await self._film()
        nothing = np.zeros(self._pool.width, bool)
        return Step(self._checked(obs), np.zeros(len(nothing)), nothing, nothing.copy(), info)

    async def step(self, action: Nest) -> Step:
        self._enter("step")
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
        self._enter("restart")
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

    def _enter(self, phase: str) -> None:
        self._go_on()
        self._phases.enter(phase)

    def _score(self, reward: np.ndarray, played: np.ndarray, info: Nest) -> None:
        for row, episode in self._scores.add(reward, played, self._over, self.max_steps):
            self.whole = bool(self._over[row])
            if keys := keys_in(info, self._info_keys):
                episode = episode._replace(info=read_row(info, keys, row, len(played), self.whole))
            self.on_episode(row, episode)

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

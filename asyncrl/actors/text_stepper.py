"""The stepper behind a Loop whose env has Text spaces."""

import asyncio
import contextlib
import copy
import functools
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from asyncrl import seeds
from asyncrl.actors.single_env import SingleStepper
from asyncrl.actors.stepper import Options
from asyncrl.actors.text_agent import OutOfRoom
from asyncrl.data import Nest, Step
from asyncrl.envs.backends import EnvRequest
from asyncrl.errors import Unavailable
from asyncrl.loops import Loop
from asyncrl.records import Episode
from asyncrl.rpc import alarms
from asyncrl.rpc.tracebacks import describe
from asyncrl.rpc.worker import Worker

T = TypeVar("T")

_SECONDS_TO_CLOSE = 5.0


@contextlib.contextmanager
def _insisting(deadline: asyncio.Timeout, seconds: float | None) -> Iterator[None]:
    """Cancel this task again every `seconds` after its deadline, in case it caught the first."""
    task, cancelled = asyncio.current_task(), 0
    assert task

    async def insist(seconds: float) -> None:
        nonlocal cancelled
        while True:
            was_late = deadline.expired()
            await asyncio.sleep(seconds)
            if was_late:
                cancelled += task.cancel()

    timer = asyncio.create_task(insist(seconds)) if seconds else None
    try:
        yield
    finally:
        if timer:
            timer.cancel()
        for _ in range(cancelled):
            task.uncancel()


class TextStepper(SingleStepper):
    """An env has a thread, so that its tools may block, until it is seen to need the main one."""

    _agent: Any
    _loop: Loop | None = None
    _begun = False
    _episode_seed = 0

    async def open(self, request: EnvRequest) -> None:
        alarms.watch()
        await self._with_alarms(functools.partial(super().open, request), self._leave_thread)

    async def run_episode(self, loop: Loop) -> None:
        agent, self._loop = self._agent, loop
        try:
            async with asyncio.timeout(agent.patience) as agent.deadline:
                with _insisting(agent.deadline, agent.patience):
                    await loop.run_episode()
        except OutOfRoom as full:
            self._end_full(full)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            crashed = error in agent.crashes and not isinstance(error, Unavailable)
            # An agent may raise an error of its own while the time-out cancels it.
            if (crashed or isinstance(error, TimeoutError)) and agent.deadline.expired():
                await self._end_late()
            elif crashed:
                self._go_on()  # If the env is a tool of the agent and has raised, it is to blame.
                self._end_crashed(error)
            else:
                raise
        else:
            if agent.deadline.expired():  # The agent has caught its cancellation.
                await self._end_late()
        finally:
            agent.deadline, agent.crashes = None, []
        self._report()

    async def reset(self, seed: int | None, options: Options) -> Step:
        self._go_on()
        self.end_episode()
        self._report()
        self._agent.start_episode()
        self._choose_seed(await self._agent.take_seed())
        self._choose_seed(seed)
        following = seeds.derive(self._episode_seed, "next")
        self._episode_seed, self._options = following if self.seed is None else self.seed, options
        self._played: list[tuple[str | None, object]] = []
        """Each reply of this episode, and what the env answered. The reset has no reply."""
        self._begun, self._counted = True, len(self._agent.episodes)
        step = await self._play(None)
        self._agent.note_reset(step)
        return step

    async def step(self, action: object) -> Step:
        if not isinstance(action, str):
            raise ValueError(f"{self.place()} was given action {action!r}, which is not text.")
        self._agent.note_action()
        step = await self._play(action)
        self._agent.note_step(step)
        return step

    def drop_episode(self) -> None:
        super().drop_episode()
        self._agent.fail()
        self._report()

    def _vet(self, action: Nest) -> Nest:
        return action

    async def _play(self, reply: str | None) -> Step:
        call = functools.partial(self._call_env, reply)
        step = await self._with_alarms(call, self._move_to_main_thread)
        if self._thread:
            self._played.append((reply, copy.deepcopy(step[:4])))
        return step

    async def _call_env(self, reply: str | None) -> Step:
        if reply is not None:
            return await super().step(reply)
        self.seed = self._episode_seed
        step, self._playing = await self._reset_env(self._options), True
        return step

    async def _with_alarms(
        self, call: Callable[[], Awaitable[T]], move: Callable[[], Awaitable[None]]
    ) -> T:
        """If `call` tries to set an alarm, its result is void, and it is repeated after `move`."""
        try:
            try:
                return await call()
            finally:
                alarms.check()
        except alarms.NeedsMainThread:
            if not alarms.on_main_thread():
                raise self._breach(
                    f"{self.place()} sets an alarm (SIGALRM), as math-verify does, which works "
                    "only on the main thread. Call asyncrl from that thread, or train with "
                    "launcher=local."
                ) from None
        self._agent.warn(
            f"{self._source.name} sets an alarm (SIGALRM), so its envs move to the main thread, "
            "and play their episodes in hand again. Calls that block no longer overlap there: "
            "for slow tools, make the step or the reward an `async def`."
        )
        with self._agent.off_the_clock():
            await move()
        return await call()

    async def _move_to_main_thread(self) -> None:
        """The void call may have changed the env, so a new one is brought to where it was."""
        steps = self.steps
        await self._rebuild(threaded=False)
        for reply, answer in self._played:
            if (await self._call_env(reply))[:4] != answer:
                raise self._breach(
                    f"{self.place()} sets an alarm (SIGALRM), which needs the main thread, but "
                    "answered the same seed and replies differently there. Set env.threads=false."
                )
        self.steps = steps - bool(self._played)  # The void step was counted.

    async def _end_late(self) -> None:
        agent = self._agent
        print(
            f"{self.place()} took more than algo.tool_timeout={agent.patience:g} s, so its "
            "episode was truncated and the env is rebuilt.",
            file=sys.stderr,
        )
        agent.fail()
        agent.counts["timeouts"] = 1
        self._cut()
        self._replace_thread()  # It may be stuck for ever, so it is left behind.
        await self._rebuild(threaded=bool(self._thread))

    def _end_crashed(self, error: BaseException) -> None:
        self._agent.note_crash(error)
        self._agent.warn(
            f"An agent raised {type(error).__name__}, which ended its episode. agent_errors counts "
            f"these, and the log has the first of each type.\n{describe(error)}",
            topic=type(error).__qualname__,
        )
        self._cut()

    def _end_full(self, full: OutOfRoom) -> None:
        limit = f"{full.tokens:,} tokens, which leave no room in algo.max_tokens or the context"
        limit = limit if full.tokens else "made more calls than algo.max_calls"
        if full.prompt is None:
            self._agent.warn(
                f"{self.place()} has {limit}, so it was truncated. out_of_room counts these.",
                topic="out_of_room",
            )
            self._cut()
        else:
            self._agent.warn(
                f"The prompt that ends with {full.prompt[-80:]!r} has {limit}. It is neither "
                "trained on nor scored, and long_prompts counts it. Raise algo.max_tokens, or "
                "shorten the prompt.",
                topic="long_prompts",
                most=20,
            )
            self.end_episode()

    def _cut(self) -> None:
        """It counts in the score even if it had no step."""
        self.end_episode()
        if self._begun and len(self._agent.episodes) == self._counted:
            self._agent.episodes.append(Episode(0.0, 0))
            self.ended_by_itself = False

    def _report(self) -> None:
        counts = self._agent.take_counts()
        for name, count in counts.items() if self._begun else ():
            self.tally.add(name, count)
        self._begun = False

    async def _rebuild(self, threaded: bool) -> None:
        limit, learned = self.max_steps, self.wrappers.state_dict()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.discard(), _SECONDS_TO_CLOSE)
        if threaded:
            self._replace_thread()
        else:
            await self._leave_thread()
        await self.open(self.request)
        await self.load_wrappers(learned, self._agent.trains)
        await self.catch_up()
        self.max_steps = limit
        if self._loop:
            self._loop.env = self.env

    def _replace_thread(self) -> None:
        if self._thread:
            self._thread.close()
            self._thread = Worker()

    async def _leave_thread(self) -> None:
        if self._thread:
            self._thread.close()
            self._thread = None

"""A stepper is what a Loop's `reset` and `step` call. It makes, calls, checks and closes an env.

This file has what all kinds share. The kinds are in single_env.py, vector_env.py,
multi_agent_env.py and text_stepper.py.
"""

import contextlib
import inspect
import operator
from collections.abc import Awaitable, Callable, Iterable, Mapping
from time import perf_counter
from typing import Any, Generic

import numpy as np
from gymnasium import Space
from typing_extensions import TypeVar

from asyncrl.actors.agent import AgentCore
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.data import Nest
from asyncrl.envs import contract
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.changes import Change, ChangeLog
from asyncrl.envs.contract import Breach
from asyncrl.envs.wrapper_state import WrapperState
from asyncrl.envs.wrappers import Scorekeeper
from asyncrl.errors import EnvError
from asyncrl.launch.heartbeat import excused
from asyncrl.loops import Loop
from asyncrl.rpc.worker import OwnLoop, Worker
from asyncrl.tally import Tally

A = TypeVar("A", bound=AgentCore)
Options = dict[str, object] | None


_MOST_FAILED_CALLS = 10
"""A Loop may catch an env's exception and try again, but only so many times in a row."""


class Broken(BaseException):
    """Ends a Loop that has caught its env's failure. `except Exception` does not stop this."""


class Stepper(Generic[A]):
    """It times each call to the env, and makes it on the env's own thread if there is one."""

    def __init__(
        self, spec: ActorSpec, agent: A, training: bool, tally: Tally, stopwatch: Stopwatch
    ) -> None:
        self.env: Any = None
        self._scorekeeper: Scorekeeper | None = None
        self.tally = tally
        self.seed: int | None = None
        """The seed of the next reset. Later resets get none."""
        self.calls = 0
        """This count is odd while the env is being called. The watchdog reads it."""
        self._raised: BaseException | None = None
        """The env's own latest exception, which a new env might not raise."""
        self._failure: tuple[BaseException | None, int, int] = None, -1, 0
        """The latest error, `calls` after it, and how many calls in a row had failed."""
        self.ended_by_itself = True
        """Whether the latest episode was ended by the env or by its own limit."""
        self.max_steps: int | None = None
        self.on_frame: Callable[[np.ndarray], None] | None = None
        """If set, it gets a picture of the env, or of the first of them, after each call."""
        self.changes = ChangeLog()
        """What callbacks have done to the run's envs."""
        self._version = -1
        self._info_keys, self._packs_info = spec.info_keys, bool(spec.info_packer)
        self._source, self._spaces = spec.source, spec.model.spaces
        self._agent, self._stopwatch = agent, stopwatch
        self._thread = Worker() if spec.source.config.threads else None
        self._own_loop = None if spec.source.is_async else OwnLoop()
        self._plainly: Callable[..., Any] = self._own_loop.call if self._own_loop else operator.call
        self._index = self.steps = 0
        self._scale, self._clip = spec.source.config.reward_scale, spec.source.clip_reward
        self._shaped = spec.source.shape_reward
        self._life_terminal = training and spec.source.life_terminal

    def run_episode(self, loop: Loop) -> Awaitable[None]:
        return loop.run_episode()

    async def close(self) -> None:
        if hasattr(self.env, "close"):
            await self._call(self.env.close)
        if self._thread:
            self._thread.close()

    async def discard(self) -> None:
        """Close an env that has raised, if it can be closed."""
        with contextlib.suppress(Exception):  # Its first error has been reported.
            await self._call(self.env.close)
        self.env = self._raised = None
        self._failure = None, -1, 0

    def place(self, row: int = 0) -> str:
        return f"{self._source.name} (env {self._index + row}) at step {self.steps}"

    def _check_spaces(self) -> None:
        wanted = self._source.agents or self._spaces
        if (found := self._source.spaces_of(self.env)) != wanted:
            raise EnvError(f"{self.place()} has {found}, but the first env has {wanted}.")

    async def open(self, request: EnvRequest) -> None:
        self._index = request.number
        # On its thread, if it has one: rendering contexts and connections are tied to theirs.
        self.request, make = request, self._source.make
        with excused():
            made = (
                await self._thread.run(make, request)
                if self._thread
                else self._plainly(make, request)
            )
        self.env, self._scorekeeper = made
        self.wrappers = WrapperState(self.env)
        self.max_steps = self._own_limit = self._source.backend.max_steps
        self._check_spaces()

    async def catch_up(self, version: int | None = None) -> None:
        """Make the changes that travel with that version, or with the one that it had before."""
        self._version = self._version if version is None else version
        await self._make(self.changes.due(self.wrappers, self._version))

    async def load_wrappers(self, state: dict[str, Any], training: bool) -> None:
        await self._make(self.changes.before(self.wrappers, state))
        self.wrappers.load_state_dict(state, training)

    async def _make(self, changes: Iterable[Change]) -> None:
        for change in changes:
            try:
                await self._call(change.make, self.env)
            except Breach as breach:
                raise self._breach(f"{self.place()}: {breach}.") from None

    def _choose_seed(self, seed: int | None) -> None:
        """A seed that the Loop gives to `reset` takes the place of ours."""
        self.seed = self.seed if seed is None else operator.index(seed)

    def _reset_arguments(self, options: Options) -> dict[str, object]:
        given = {"seed": self.seed, "options": options}
        return {name: value for name, value in given.items() if value is not None}

    def _checked_action(self, space: Space[Any], action: Nest, *leading: int) -> Nest:
        if (checked := contract.read_action(space, action, leading)) is None:
            raise ValueError(
                f"{self.place()} was given action {action!r}, which is not in {space}."
            )
        return checked

    async def _film(self) -> None:
        if self.on_frame:
            self.on_frame(await self._call(self.env.render))

    def _lives_in(self, info: Mapping[str, Any]) -> Any:
        if "lives" not in info:
            raise EnvError(f"env.life_terminal needs info['lives'], which {self.place()} lacks.")
        return info["lives"]

    async def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        self.calls += 1
        began = perf_counter()
        try:
            result = (
                self._thread.run(function, *args)
                if self._thread
                else self._plainly(function, *args)
            )
            self._stopwatch.seconds["env"] += perf_counter() - began
            while inspect.isawaitable(result):
                self._stopwatch.wait("env")
                try:
                    result = await result
                finally:
                    self._stopwatch.wait("env", -1)
            return result
        except (Exception, SystemExit) as error:
            self._blame(error)
            raise
        finally:
            self.calls += 1

    @property
    def failure(self) -> BaseException | None:
        """What the env's latest call raised, or what was wrong with its answer."""
        return self._failure[0] if self._failure[1] == self.calls else None

    def _go_on(self) -> None:
        """End a Loop that has caught its env's failure and tries to play on."""
        if self.failure:
            raise Broken

    def _breach(self, message: str) -> EnvError:
        self._failure = (error := EnvError(message)), self.calls, 0
        return error

    def owns(self, error: BaseException) -> bool:
        """Whether the env raised it. A coroutine turns a StopIteration into a RuntimeError."""
        stopped = isinstance(error.__cause__, StopIteration)
        return error is self._raised or (stopped and error.__cause__ is self._raised)

    def _blame(self, error: BaseException) -> None:
        error.add_note(f"Raised by {self.place()}.")
        if not isinstance(error, Breach):
            self._raised = error
        _, calls, count = self._failure
        self._failure = error, self.calls + 1, count + 1 if calls == self.calls - 1 else 1
        if self._failure[2] == _MOST_FAILED_CALLS:
            raise Broken from None

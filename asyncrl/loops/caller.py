"""What calling one env and calling a vector env have in common."""

import contextlib
import inspect
from time import perf_counter
from typing import TYPE_CHECKING, Any

from asyncrl.envs.backends import Order
from asyncrl.envs.contract import Breach
from asyncrl.errors import EnvError
from asyncrl.launch.pulse import excused
from asyncrl.loops.stopwatch import Stopwatch
from asyncrl.rpc.worker import Worker
from asyncrl.tally import Tally

if TYPE_CHECKING:
    from asyncrl.loops.crew import Scene


class Caller:
    """Runs an env's methods on its thread if it has one, timed, and under the watchdog's eye."""

    def __init__(
        self, scene: "Scene", agent: Any, training: bool, tally: Tally, stopwatch: Stopwatch
    ) -> None:
        self.env: Any = None
        self.tally = tally
        self.seed: int | None = None
        """For the next reset only."""
        self.calls = 0
        """Odd while the env is being called."""
        self._raised: BaseException | None = None
        """The env's own latest exception, which a new env might not raise."""
        self.max_steps: int | None = None
        self.on_frame: Any = None
        """If set, it gets a picture of the env, or of the first of them, after each call."""
        self._source, self._spaces = scene.source, scene.model.spaces
        self._agent, self._stopwatch = agent, stopwatch
        self._thread = Worker() if scene.source.config.threads else None
        self._index = self._steps = 0
        self._scale, self._clip = scene.source.config.reward_scale, scene.source.clip_reward
        self._life_terminal = training and scene.source.life_terminal

    async def close(self) -> None:
        if hasattr(self.env, "close"):
            await self._call(self.env.close)
        if self._thread:
            self._thread.close()

    async def discard(self) -> None:
        """Close an env that has raised, if it can be closed."""
        with contextlib.suppress(Exception):
            await self._call(self.env.close)
        self.env = self._raised = None

    def place(self, row: int = 0) -> str:
        return f"{self._source.name} (env {self._index + row}) at step {self._steps}"

    def _check_spaces(self) -> None:
        wanted = self._source.agents or self._spaces
        if (found := self._source.spaces_of(self.env)) != wanted:
            raise EnvError(f"{self.place()} has {found}, but the first env has {wanted}.")

    async def _make(self, order: Order) -> None:
        self._index = order.number
        # On its thread, if it has one: rendering contexts and connections are tied to theirs.
        worker = self._thread or Worker(threaded=False)
        self.order = order
        with excused():
            self.env, self._scorekeeper = await worker.run(self._source.make, order)
        self.max_steps = self._source.backend.max_steps

    async def _film(self) -> None:
        if self.on_frame:
            self.on_frame(await self._call(self.env.render))

    def _lives_in(self, info: Any) -> Any:
        if "lives" not in info:
            raise EnvError(f"env.life_terminal needs info['lives'], which {self.place()} lacks.")
        return info["lives"]

    async def _call(self, function: Any, *args: Any) -> Any:
        self.calls += 1
        began = perf_counter()
        try:
            result = self._thread.run(function, *args) if self._thread else function(*args)
            self._stopwatch.seconds["env"] += perf_counter() - began
            return await self._wait(result)
        except (Exception, SystemExit) as error:
            self._blame(error)
            raise
        finally:
            self.calls += 1

    def owns(self, error: BaseException) -> bool:
        """Whether the env raised it. A coroutine turns a StopIteration into a RuntimeError."""
        stopped = isinstance(error.__cause__, StopIteration)
        return error is self._raised or (stopped and error.__cause__ is self._raised)

    def _blame(self, error: BaseException) -> None:
        error.add_note(f"Raised by {self.place()}.")
        if not isinstance(error, Breach):
            self._raised = error

    async def _wait(self, result: Any) -> Any:
        while inspect.isawaitable(result):
            self._stopwatch.wait("env")
            try:
                result = await result
            finally:
                self._stopwatch.wait("env", -1)
        return result

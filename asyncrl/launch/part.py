"""One part of a program, and how it runs inside whichever event loop a launcher gives it."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncrl.errors import PartFailed
from asyncrl.launch.heartbeat import excused, is_excused
from asyncrl.rpc.meter import Meter
from asyncrl.rpc.server import Server
from asyncrl.rpc.tasks import cancel, together
from asyncrl.rpc.tracebacks import describe
from asyncrl.rpc.transport import Transport
from asyncrl.rpc.worker import Worker

Task = asyncio.Task[Any]

_LOOKS_PER_TIMEOUT = 10


def _on_the_spot() -> Worker:
    return Worker(threaded=False)


@dataclass
class Part:
    name: str
    target: Callable[..., Any]
    """A `Remote` class if the part is `served`, and otherwise a function."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    served: bool
    state: Any = None
    """Given to the new object's `load_state_dict` before its first call."""
    timeout: float | None = None
    """The seconds that one call on the object's thread may take."""
    inline_worker: Callable[[], Worker] = _on_the_spot
    """Makes the worker for its plain code, if it shares its event loop with the other parts."""


class Stuck(TimeoutError):
    """A call has hung, which it might not in a new process."""


class Host:
    """Runs a part. A served object goes on answering after its `main` ends, until `close`."""

    def __init__(
        self, part: Part, transport: Transport, *, threaded: bool, meter: Meter | None = None
    ) -> None:
        self._part, self._transport = part, transport
        self._worker = Worker() if threaded else part.inline_worker()
        self._server: Server | None = None
        self.meter = meter or Meter()
        self.meter.part = part.name
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Fails if the served object tries to end its process, or hangs."""
        self.work: Task = asyncio.create_task(self._work())
        """The part's function or `main`."""
        self._watch = asyncio.create_task(self._fail_if_stuck(threaded))

    async def close(self) -> None:
        await cancel(self._watch)
        if self._server:
            await self._server.close()
        self._worker.close()

    async def _fail_if_stuck(self, threaded: bool) -> None:
        timeout = self._part.timeout if threaded else None
        # Looks are counted, not timed, so that a suspended machine is no fault on waking.
        calls = looks = 0
        while timeout and not self.failure.done():
            if looks == _LOOKS_PER_TIMEOUT:
                message = f"A call has not returned for {timeout:g} s. If it is only slow, raise "
                message += f"faults.timeout. It is now at:\n{self._worker.stack()}"
                return self.failure.set_exception(Stuck(message))
            await asyncio.sleep(timeout / _LOOKS_PER_TIMEOUT)
            before, calls = calls, self._worker.calls
            looks = looks + 1 if calls == before and calls % 2 and not is_excused() else 0

    async def _work(self) -> Any:
        self._worker.adopt()
        self.meter.adopt()
        (result,) = await together(self._serve() if self._part.served else self._call())
        return result

    async def _call(self) -> Any:
        result = self._part.target(*self._part.args, **self._part.kwargs)
        return await result if inspect.isawaitable(result) else result

    async def _serve(self) -> Any:
        part = self._part

        def build() -> Any:
            self.meter.adopt()
            return part.target(*part.args, **part.kwargs)

        # On the worker, like its plain methods: sqlite and OpenGL objects are tied to a thread.
        with excused():
            target = await self._worker.run(build)
            if part.state is not None:
                await self._worker.run(target.load_state_dict, part.state)
        self._server = Server(target, part.name, self._transport, self.failure)
        return await target.main()


def failed(name: str, error: BaseException) -> PartFailed:
    """The report of an exception that ended a part."""
    return PartFailed(f"{name} failed:\n{describe(error)}")


def stop_order(parts: list[Part], leads: set[str]) -> list[list[str]]:
    """The leads are cancelled first, so that they can still call the others as they clean up."""
    return [
        [part.name for part in parts if part.name in leads],
        [part.name for part in parts if part.name not in leads],
    ]

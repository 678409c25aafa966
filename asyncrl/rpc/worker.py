"""Where blocking work runs, so that it does not stop a part from serving calls."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_current: contextvars.ContextVar["Worker"] = contextvars.ContextVar("worker")


class Worker:
    """Runs functions one at a time on one thread, or on the spot if it is not `threaded`.

    The thread is a daemon, unlike an executor's, so a call that hangs cannot hold up an exit.
    """

    def __init__(self, threaded: bool = True) -> None:
        self._jobs: queue.SimpleQueue[Any] | None = None
        if threaded:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_work, args=(self._jobs,), daemon=True).start()

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        if self._jobs is None:
            return function(*args)
        future = asyncio.get_running_loop().create_future()
        self._jobs.put((future, function, args))
        return await future

    def adopt(self) -> None:
        """Serve `offload` for this task and the tasks that it starts."""
        _current.set(self)

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)


async def offload(function: Callable[..., T], *args: Any) -> T:
    """Run `function` on the current part's worker. Cancelling this does not stop the function."""
    return await _current.get().run(function, *args)


def _work(jobs: queue.SimpleQueue[Any]) -> None:
    while job := jobs.get():
        _run(*job)
        del job  # Its arguments may be large, and the next job may be long in coming.


def _run(future: asyncio.Future[Any], function: Callable[..., Any], args: Any) -> None:
    result, error = None, None
    try:
        result = function(*args)
    except StopIteration as stop:  # A future refuses to carry this one.
        error = RuntimeError(f"{function!r} raised StopIteration")
        error.__cause__ = stop
    except BaseException as raised:
        error = raised  # type: ignore[assignment]
    if not future.get_loop().is_closed():
        future.get_loop().call_soon_threadsafe(_settle, future, result, error)


def _settle(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)

"""Where blocking work runs, so that it does not stop a part from serving calls."""

import asyncio
import contextvars
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from asyncrl.internals import outside_task, running_loop, set_running_loop
from asyncrl.rpc import alarms

T = TypeVar("T")

_TASKS_ARE_BY_THREAD = sys.version_info >= (3, 14)

_current: contextvars.ContextVar["Worker"] = contextvars.ContextVar("worker")


class OwnLoop:
    """Calls plain code as if no event loop were running, so that it can run one of its own."""

    def __init__(self) -> None:
        self._theirs: Any = None
        """What the code left as the running loop. Playwright counts on finding it there."""

    def call(self, function: Callable[..., T], *args: Any) -> T:
        if (ours := running_loop()) and _TASKS_ARE_BY_THREAD:
            with outside_task():
                return self._call(ours, function, args)
        return self._call(ours, function, args)

    def _call(self, ours: Any, function: Callable[..., T], args: Any) -> T:
        set_running_loop(self._theirs)
        try:
            return function(*args)
        finally:
            self._theirs = running_loop()
            set_running_loop(ours)


class Worker:
    """Runs functions one at a time on one thread, or on the spot if it is not `threaded`.

    The thread is a daemon, unlike an executor's, so a call that hangs cannot hold up an exit.
    """

    def __init__(self, threaded: bool = True) -> None:
        self._jobs: queue.SimpleQueue[Any] | None = None
        self._own_loop = OwnLoop()
        self.calls = 0
        """Odd while its thread is in a call."""
        if threaded:
            self._jobs = queue.SimpleQueue()
            self._thread = threading.Thread(target=self._work, args=(self._jobs,), daemon=True)
            self._thread.start()

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        if self._jobs is None:
            return self._own_loop.call(function, *args)
        future = asyncio.get_running_loop().create_future()
        self._jobs.put((future, function, args))
        return await future

    def adopt(self) -> None:
        """Serve `offload` for this task and the tasks that it starts."""
        _current.set(self)

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)

    def stack(self) -> str:
        """Where its thread is now."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame, limit=4))

    def _work(self, jobs: queue.SimpleQueue[Any]) -> None:
        while job := jobs.get():
            self.calls += 1
            _run(*job)
            self.calls += 1
            del job  # Its arguments may be large, and the next job may be long in coming.


async def offload(function: Callable[..., T], *args: Any) -> T:
    """Run `function` on the current part's worker. Cancelling this does not stop the function."""
    return await _current.get().run(function, *args)


def _run(future: asyncio.Future[Any], function: Callable[..., Any], args: Any) -> None:
    result, error = None, None
    try:
        try:
            result = function(*args)
        finally:
            alarms.check()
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

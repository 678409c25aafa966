"""Where blocking work runs, so that it does not stop a part from serving calls."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import operator
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from asyncrl.internals import outside_task, running_loop, set_running_loop
from asyncrl.rpc import alarms, meter

A = TypeVar("A")
T = TypeVar("T")

_TASKS_ARE_BY_THREAD = sys.version_info >= (3, 14)

_current: contextvars.ContextVar["Worker"] = contextvars.ContextVar("worker")
_job = threading.local()
"""While a worker's thread runs a function, `wait` has the event loop run a coroutine for it."""


class OwnLoop:
    """Calls plain code as if no event loop were running, so that it can run one of its own."""

    def __init__(self) -> None:
        self._theirs: Any = None
        """What the code left as the running loop. Playwright counts on finding it there."""

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return self.call_from(running_loop(), operator.call, functools.partial(function, *args))

    def call_from(
        self, ours: asyncio.AbstractEventLoop | None, function: Callable[[A], T], argument: A
    ) -> T:
        """`ours` is the running loop. Looking that up is a system call in Python 3.11."""
        if _TASKS_ARE_BY_THREAD and ours and asyncio.current_task(ours):
            with outside_task():
                return self.call_from(ours, function, argument)
        set_running_loop(self._theirs)
        try:
            return function(argument)
        finally:
            self._theirs = running_loop()
            set_running_loop(ours)


class Worker:
    """Runs functions one at a time on one thread, or on the spot if it is not `threaded`.

    The thread is a daemon, unlike an executor's, so a call that hangs cannot hold up an exit.
    """

    def __init__(self, threaded: bool = True) -> None:
        self._threaded, self._own_loop = threaded, OwnLoop()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.calls = 0
        """This count is odd while the thread is in a call."""
        self._thread = threading.Thread(target=self._work, daemon=True)
        if threaded:
            self._thread.start()

    async def run(self, function: Callable[..., T], *args: object) -> T:
        if not self._threaded:
            return self._own_loop.call(function, *args)
        return await self.start(function, *args)

    def start(self, function: Callable[..., T], *args: object) -> asyncio.Future[T]:
        """Hand the function to the thread before returning."""
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        future: asyncio.Future[T] = loop.create_future()

        def wait(call: Coroutine[None, None, T]) -> T:
            return context.run(asyncio.run_coroutine_threadsafe, call, loop).result()

        def settle(result: T, error: BaseException | None) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(_settle, future, result, error)

        self._jobs.put(functools.partial(_run, function, args, wait, settle))
        return future

    def adopt(self) -> None:
        """Serve `offload` for this task and the tasks that it starts."""
        _current.set(self)

    def close(self) -> None:
        self._jobs.put(None)

    def stack(self) -> str:
        """The last frames of the call that the thread is in."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame, limit=4))

    def _work(self) -> None:
        while job := self._jobs.get():
            self.calls += 1
            job()
            self.calls += 1
            del job  # Its arguments may be large, and the next job may be long in coming.


class WorkerInTurns(Worker):
    """The event loop stands still while a function runs, except when that calls `wait_for`.

    So plain code can wait for a call, and yet never runs at the same time as the loop's tasks.
    The loop takes each of its turns within the context that `between` gives.
    """

    def __init__(
        self,
        between: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        super().__init__()
        self._between, self._lock = between, asyncio.Lock()

    async def run(self, function: Callable[..., T], *args: object) -> T:
        return await asyncio.shield(self._take_turns(function, args))  # Or the thread would hang.

    async def _take_turns(self, function: Callable[..., T], args: tuple[object, ...]) -> T:
        # An entry is a call to await and a future for its result, or None at the function's end.
        turns: queue.SimpleQueue[Any] = queue.SimpleQueue()
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        def wait(call: Coroutine[None, None, T]) -> T:
            turns.put((call, reply := concurrent.futures.Future[T]()))
            return reply.result()

        def settle(result: T, error: BaseException | None) -> None:
            _settle(outcome, result, error)
            turns.put(None)

        async with self._lock:
            self._jobs.put(functools.partial(_run, function, args, wait, settle))
            while turn := turns.get():
                call, reply = turn
                with self._between():
                    await asyncio.wait([task := asyncio.ensure_future(call)])
                _settle(reply, None if task.exception() else task.result(), task.exception())
        return outcome.result()


async def offload(function: Callable[..., T], *args: object) -> T:
    """Run `function` on the current part's worker. Cancelling this does not stop the function."""
    return await _current.get().run(meter.current().timed(function), *args)


def wait_for(
    function: Callable[..., Coroutine[None, None, T]], /, *args: object, **kwargs: object
) -> T:
    """From a function that a worker runs: have the worker's event loop await this call."""
    if not hasattr(_job, "wait"):
        raise RuntimeError(
            "A service cannot be called from here. Call it from a hook of a Callback, from a "
            "Sampler's sample, or from a Learner's __init__ or its update."
        )
    return _job.wait(function(*args, **kwargs))


def _run(
    function: Callable[..., T],
    args: tuple[object, ...],
    wait: Callable[..., object],
    settle: Callable[[Any, BaseException | None], None],
) -> None:
    result, error, _job.wait = None, None, wait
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
    settle(result, error)


def _settle(
    future: asyncio.Future[T] | concurrent.futures.Future[T], result: T, error: BaseException | None
) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)

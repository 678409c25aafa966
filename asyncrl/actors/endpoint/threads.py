"""The executor behind `asyncio.to_thread`, in a process whose Loops run agents."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class ThreadPerCall(ThreadPoolExecutor):
    """Gives each call a daemon thread. asyncio accepts only a subclass of its own executor.

    That one has a few threads, so most agents would wait for others, and those that hang would
    soon hold them all, and keep the process from ending.
    """

    def submit(self, function: Callable[..., T], /, *args: object, **kwargs: object) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except StopIteration as stop:  # An asyncio future refuses to carry this one.
                    failure = RuntimeError("The agent's thread raised StopIteration.")
                    failure.__cause__ = stop
                    future.set_exception(failure)
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future

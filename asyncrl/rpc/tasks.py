"""Concurrent tasks that never outlive their owner."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from asyncrl.errors import Unavailable


async def together(*work: Awaitable[Any]) -> list[Any]:
    """Run everything to its end. The first exception cancels the rest and is raised as it is.

    `asyncio.TaskGroup` would wrap one copy of a shared fault per task in an exception group.
    """
    tasks = [asyncio.ensure_future(_exit_as_error(each)) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)
        for each in filter(inspect.iscoroutine, work):
            each.close()  # Python would warn of one that was cancelled before it began.


async def until_done(work: Awaitable[Any], *beside: Awaitable[Any]) -> Any:
    """The result of `work`, with the rest running for as long as it does.

    If `work` fails as it cleans up after a cancellation, that failure is raised.
    """
    tasks = [asyncio.ensure_future(_exit_as_error(each)) for each in (work, *beside)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        await cancel(*tasks)
        if not tasks[0].cancelled() and (error := tasks[0].exception()):
            raise error


async def persistently(call: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    """Repeat a call that may safely run twice, until a part lives to answer it."""
    while True:
        with contextlib.suppress(Unavailable):
            return await call(*args)


async def cancel(*tasks: asyncio.Future[Any]) -> None:
    """Cancel tasks and wait until they have cleaned up."""
    for task in tasks:
        if not (isinstance(task, asyncio.Task) and task.cancelling()):
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _exit_as_error(work: Awaitable[Any]) -> Any:
    # asyncio lets SystemExit stop the whole event loop, past every owner's clean-up.
    try:
        return await work
    except SystemExit as exit:
        raise RuntimeError(f"sys.exit({exit.code!r}) was called") from exit

"""Steps the envs of many Loops in a row.

A quick env's code and the framework's push each other out of the CPU's caches and branch
predictors. Keeping each together saves more than the extra pass of the event loop costs.
"""

import asyncio
from collections.abc import Awaitable
from time import perf_counter
from typing import Any

from asyncrl.loops.stopwatch import Stopwatch


class NextPass:
    """What `asyncio.sleep(0)` does, with no frame."""

    __await__: Any = (None,).__iter__


_NEXT_PASS = NextPass()


class Lineup:
    def __init__(self, stopwatch: Stopwatch) -> None:
        self._stopwatch, self._loop = stopwatch, asyncio.get_running_loop()
        self._row: list[list[Any]] = []

    def join(self, order: list[Any]) -> Awaitable[None]:
        """Await it, and `[stepper, action]` has become `[stepper, step or exception]`."""
        if not self._row:
            self._loop.call_soon(self._step_all)  # It is then ahead of every Loop that joins.
        self._row.append(order)
        return _NEXT_PASS

    def put_off_cancel(self) -> None:
        """To the task's next wait: its env has stepped, and the Loop must not lose the answer."""
        # Not at once, because an `asyncio.timeout` that ends before that wait takes it back.
        self._loop.call_soon(_cancel_again, asyncio.current_task())

    def _step_all(self) -> None:
        row, self._row, began = self._row, [], perf_counter()
        for order in row:
            try:
                order[1] = order[0].step_now(order[1])
            except BaseException as error:
                order[1] = error
        self._stopwatch.seconds["env"] += perf_counter() - began


def _cancel_again(task: Any) -> None:
    if task.cancelling():
        task.uncancel()
        task.cancel()

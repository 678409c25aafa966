"""Fails an actor or an evaluator whose env does not answer, or whose event loop is stuck."""

import asyncio
import sys
import threading
import traceback
from collections import deque
from collections.abc import Sequence

from asyncrl.actors.stepper import Stepper
from asyncrl.launch import heartbeat
from asyncrl.launch.child import report_failure

_LOOKS_PER_TIMEOUT = 10


class Watchdog:
    """It is a thread, since a blocked env stops the event loop. A step pays two increments."""

    def __init__(self, steppers: Sequence[Stepper], timeout: float) -> None:
        self._steppers, self._timeout = steppers, timeout
        self._loop, self._watched = asyncio.get_running_loop(), threading.get_ident()
        self._beats = 0
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        # Looks are counted, not timed, so that a suspended machine is no fault on waking.
        looks: deque[tuple[int, list[int]]] = deque(maxlen=_LOOKS_PER_TIMEOUT + 1)
        while not self._closed.wait(self._timeout / _LOOKS_PER_TIMEOUT):
            if heartbeat.is_excused():
                looks.clear()
            looks.append((self._beats, [stepper.calls for stepper in self._steppers]))
            self._loop.call_soon_threadsafe(self._beat)
            if len(looks) < _LOOKS_PER_TIMEOUT + 1:
                continue
            pairs = zip(self._steppers, looks[0][1], looks[-1][1], strict=True)
            silent = [stepper.place() for stepper, then, now in pairs if then == now and now % 2]
            if silent or looks[0] == looks[-1]:
                self._report(silent[0] if silent else "A Loop")
                return

    def _beat(self) -> None:
        self._beats += 1

    def _report(self, who: str) -> None:
        stack = traceback.format_stack(sys._current_frames()[self._watched], limit=4)
        report_failure(
            TimeoutError(
                f"{who} has not answered for {self._timeout:g} s. If it is only slow, raise "
                f"faults.timeout. The process is now at:\n{''.join(stack)}"
            )
        )

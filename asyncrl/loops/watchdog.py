"""Fails a part whose env does not answer."""

import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any

from asyncrl.errors import EnvError
from asyncrl.launch.child import report_failure

_LOOKS_PER_TIMEOUT = 10


class Watchdog:
    """A thread, because a blocked env stops the event loop. It costs a step two increments.

    Each stepper's `calls` is odd while its env is being called.
    """

    def __init__(self, steppers: Sequence[Any], timeout: float) -> None:
        self._steppers, self._timeout = steppers, timeout
        self._watched = threading.get_ident()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        seen = [(0, 0.0)] * len(self._steppers)
        # Looks are counted, not timed, so that a suspended machine is no fault on waking.
        while not self._closed.wait(self._timeout / _LOOKS_PER_TIMEOUT):
            for i, stepper in enumerate(self._steppers):
                calls, looks = seen[i]
                seen[i] = stepper.calls, looks + 1 if stepper.calls == calls and calls % 2 else 0
                if seen[i][1] >= _LOOKS_PER_TIMEOUT:
                    report_failure(self._error(stepper))
                    return

    def _error(self, stepper: Any) -> EnvError:
        stack = traceback.format_stack(sys._current_frames()[self._watched], limit=4)
        return EnvError(
            f"{stepper.place()} has not answered for {self._timeout:g} s. "
            f"If it is only slow, raise faults.timeout. The process is now at:\n{''.join(stack)}"
        )

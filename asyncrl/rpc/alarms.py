"""Notices user code that sets an alarm (SIGALRM), which Python allows only on the main thread.

On any other thread such code gets a ValueError. A reward function tends to catch that, and then
scores a right answer as a wrong one. So whatever runs user code in a thread calls `check` after it.
"""

import functools
import signal
import threading

from asyncrl.internals import on_setting_a_signal_handler

_this_thread = threading.local()


class NeedsMainThread(RuntimeError):
    """A call tried to set an alarm on another thread, so its result cannot be trusted."""


@functools.cache
def watch() -> None:
    """From now on, `check` works in this process. Setting a handler behaves as before."""
    on_setting_a_signal_handler(_note)


def check() -> None:
    """Raise if this thread has been refused an alarm since the last check."""
    if vars(_this_thread).pop("refused", False):
        raise NeedsMainThread(
            "This call sets an alarm (SIGALRM), as math-verify does, which works only on the main "
            "thread. Make the method an `async def`, which runs there."
        )


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _note(number: int) -> None:
    if number == signal.SIGALRM and not on_main_thread():
        _this_thread.refused = True

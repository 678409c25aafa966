"""A process's signs of life, which its event loop sends to its supervisor."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

_beat: Callable[[bool], None] | None = None
_excuses = 0


def start(beat: Callable[[bool], None], timeout: float) -> None:
    global _beat
    _beat, loop = beat, asyncio.get_running_loop()

    def again() -> None:
        beat(_excuses > 0)
        loop.call_later(min(timeout / 4, 10), again)

    loop.call_later(0.1, again)


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """For work that may rightly hold up the event loop for long, such as a constructor."""
    _change(1)
    try:
        yield
    finally:
        _change(-1)


def is_excused() -> bool:
    return _excuses > 0


def _change(by: int) -> None:
    global _excuses
    before, _excuses = _excuses, _excuses + by
    if _beat and not (before and _excuses):
        _beat(_excuses > 0)

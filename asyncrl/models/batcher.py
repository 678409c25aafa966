"""What a `Generator` asks of the part that samples tokens for many requests at once."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class Progress(NamedTuple):
    """Every token that a request has been given so far."""

    tokens: list[int]
    log_probs: list[float]
    finished: bool
    error: str | None = None


class Request(NamedTuple):
    """It finishes at a token that ends a reply, after `most` tokens, or when the batcher stops."""

    name: str
    prompt: list[int]
    most: int
    report: Callable[[Progress], None]
    """Called on the event loop when the request finishes."""
    streaming: bool = False
    """Whether `report` is also called after each token."""


class Batcher(Protocol):
    """Samples on a thread of its own. The model's weights may change only while it is stopped."""

    caches_prompts: bool
    """Whether a request gains from an earlier one that started with the same tokens."""

    def start(self) -> None: ...

    def add(self, request: Request) -> None:
        """Call this on the event loop. It raises if the batcher has stopped."""

    def cancel(self, name: str) -> None:
        """Stop working on a request. A report that is on its way may still arrive."""

    def stop(self) -> None:
        """Finish the requests that have begun, with the tokens that they have, and empty the cache.

        A request that has not begun may be dropped with no report.
        """

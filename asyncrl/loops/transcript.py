"""What a Loop's `score_group` is told of each episode of a language model."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Transcript(NamedTuple):
    """One episode of a group. A Loop that has this method gives each its final reward:

    ```
    async def score_group(self, episodes: list[Transcript]) -> list[float]
    ```
    """

    messages: list[dict[str, Any]]
    """The conversation, with the model's replies. If there were several, this is the last."""
    others: list[list[dict[str, Any]]]
    """The other conversations of an episode that used `agent.endpoint`."""
    action: Any
    """What the latest `observe` was given, which is usually the answer. It is None without one."""
    info: Mapping[str, Any]
    """The `info` of the step that the latest `observe` was given."""
    reward: float
    """The sum of the rewards that were observed."""
    failed: bool
    """Whether it timed out, ran out of room or raised. By default it then ranks last."""

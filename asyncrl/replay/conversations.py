"""Groups of conversations as they travel, and as the learner sees them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncrl.data import Batch, Nest, map_nest, stack


@dataclass
class Conversation:
    """One episode as one sequence. It travels as its `vars`."""

    tokens: list[int] = field(default_factory=list)
    log_prob: list[float] = field(default_factory=list)
    turn: list[int] = field(default_factory=list)
    """For each token, the number of the reply that it is in, or -1."""
    extras: list[Nest] = field(default_factory=list)
    """Of each reply."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    reward: float = 0.0
    failed: bool = False
    """Whether it timed out, ran out of room, or its env raised."""
    out_of_room: bool = False


def join(groups: list[list[Conversation]], tickets: list[int]) -> Batch:
    """As `[group, episode, ...]`, with padding at the end."""
    episodes = [x for group in groups for x in group]
    batch = Batch(
        tokens=_padded([x.tokens for x in episodes], np.int64),
        log_prob=_padded([x.log_prob for x in episodes], np.float32),
        turn=_padded([x.turn for x in episodes], np.int64, -1),
        reward=np.array([x.reward for x in episodes], np.float32),
        failed=np.array([x.failed for x in episodes]),
        out_of_room=np.array([x.out_of_room for x in episodes]),
        version=np.repeat(tickets, len(groups[0])),
        group=np.arange(len(groups)).repeat(len(groups[0])),
        extras=_extras(episodes),
    )
    batch.valid = batch.turn >= 0
    return batch.map(lambda x: x.reshape(len(groups), -1, *x.shape[1:]))


def _padded(rows: list[Any], dtype: Any, fill: int = 0) -> np.ndarray:
    result = np.full((len(rows), max(1, *map(len, rows))), fill, dtype)
    for padded, row in zip(result, rows, strict=True):
        padded[: len(row)] = row
    return result


def _extras(episodes: list[Conversation]) -> Nest:
    """As `[episode, turn, ...]`, with zeros for a turn that has none."""
    places = [(i, t) for i, x in enumerate(episodes) for t, own in enumerate(x.extras) if own]
    if not places:
        return {}
    try:
        given = stack([episodes[i].extras[t] for i, t in places])
    except ValueError as error:
        raise ValueError(f"Every step must have extras of the same form: {error}") from None

    def spread(values: np.ndarray) -> np.ndarray:
        turns = max(len(x.extras) for x in episodes)
        result = np.zeros((len(episodes), turns, *values.shape[1:]), values.dtype)
        result[tuple(zip(*places, strict=True))] = values
        return result.astype(np.float32) if values.dtype == np.float64 else result

    return map_nest(spread, given)

"""Reads the fragments of a language model's run. Each is a group of conversations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.data import DEFAULT_MODULE, Batch, Nest, map_nest, stack
from asyncrl.records import Round, Shipment
from asyncrl.replay.fragments import Fragment, FragmentFormat
from asyncrl.rpc.codec import record


@record
@dataclass
class Conversation:
    """One episode as tokens. If it has several sequences, they follow one another."""

    tokens: list[int] = field(default_factory=list)
    log_prob: list[float] = field(default_factory=list)
    turn: list[int] = field(default_factory=list)
    """For each token, the number of the reply that it is in, or -1."""
    extras: list[Nest] = field(default_factory=list)
    """What the Loop gave `observe` with each reply."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    reward: float = 0.0
    failed: bool = False
    """Whether it timed out, ran out of room, or its env or its agent raised."""
    out_of_room: bool = False
    starts: list[int] = field(default_factory=list)
    """Where each sequence after the first starts."""
    others: list[list[dict[str, Any]]] = field(default_factory=list)
    """The messages of the sequences before the last, whose own are `messages`."""
    weight: float = 1.0
    """The weight of each of its tokens in the loss."""

    def add_sequence(
        self,
        tokens: list[int],
        log_prob: list[float],
        turn: list[int],
        messages: list[dict[str, Any]],
    ) -> None:
        if self.tokens:
            self.starts.append(len(self.tokens))
            self.others.append(self.messages)
        self.tokens += tokens
        self.log_prob += log_prob
        self.turn += turn
        self.messages = messages


class GroupFormat(FragmentFormat):
    def unpack(self, shipment: Shipment) -> list[Fragment]:
        return list(map(Fragment, shipment.labels, shipment.steps))

    def join(self, fragments: list[Fragment]) -> Round:
        """Each reply counts as a step."""
        groups = [fragment.steps for fragment in fragments]
        versions = np.array([fragment.label.version for fragment in fragments])
        replies = sum(len(conversation.extras) for group in groups for conversation in group)
        return Round({DEFAULT_MODULE: join(groups, versions)}, replies, versions=versions)


def join(groups: list[list[Conversation]], versions: ArrayLike) -> Batch:
    """The batch is `[group, episode, ...]`, with padding at the end of each episode."""
    episodes = [x for group in groups for x in group]
    batch = Batch(
        tokens=_padded([x.tokens for x in episodes], np.int64),
        log_prob=_padded([x.log_prob for x in episodes], np.float32),
        turn=_padded([x.turn for x in episodes], np.int64, -1),
        sequence=_padded([_sequence_numbers(x) for x in episodes], np.int64, -1),
        weight=np.array([x.weight for x in episodes], np.float32),
        reward=np.array([x.reward for x in episodes], np.float32),
        failed=np.array([x.failed for x in episodes]),
        out_of_room=np.array([x.out_of_room for x in episodes]),
        version=np.repeat(versions, len(groups[0])),
        group=np.arange(len(groups)).repeat(len(groups[0])),
        extras=_extras(episodes),
    )
    batch.valid = batch.turn >= 0
    return batch.map(lambda x: x.reshape(len(groups), -1, *x.shape[1:]))


def _sequence_numbers(episode: Conversation) -> list[int]:
    return np.searchsorted(episode.starts, range(len(episode.tokens)), side="right").tolist()


def _padded(rows: Sequence[Sequence[float]], dtype: type, fill: int = 0) -> np.ndarray:
    result: np.ndarray = np.full((len(rows), max(1, *map(len, rows))), fill, dtype)
    for padded, row in zip(result, rows, strict=True):
        padded[: len(row)] = row
    return result


def _extras(episodes: list[Conversation]) -> Nest:
    """The extras as `[episode, turn, ...]`, with zeros for a turn that has none."""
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

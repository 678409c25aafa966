"""Reads the fragments of a MultiAgentLoop, in which each agent has its own number of steps.

Such a fragment has a part for each policy. A part is rows, agent after agent, with the `lengths`
of those runs of rows.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from asyncrl.data import Batch, Nest, concatenate, take
from asyncrl.records import Round, Shipment
from asyncrl.replay.fragments import Fragment, FragmentFormat
from asyncrl.rpc.codec import record


@record
class RaggedSteps(NamedTuple):
    env_steps: int
    parts: dict[str, Nest]
    """The rows of each policy."""


class RaggedFormat(FragmentFormat):
    def unpack(self, shipment: Shipment) -> list[Fragment]:
        return list(map(Fragment, shipment.labels, shipment.steps))

    def outline(self, steps: Nest, fields: Collection[str]) -> Nest:
        outline, fields = super().outline, {*fields, "lengths"}
        return [
            RaggedSteps(count, {policy: outline(rows, fields) for policy, rows in parts.items()})
            for count, parts in steps
        ]

    def join(self, fragments: list[Fragment]) -> Round:
        """Each policy that has steps in any of the fragments gets a batch."""
        each = [fragment.steps.parts for fragment in fragments]
        policies = dict.fromkeys(policy for parts in each for policy in parts)
        batches = {key: _pad([parts[key] for parts in each if key in parts]) for key in policies}
        versions = np.concatenate([x.version[0] for x in batches.values()]) if batches else None
        return Round(batches, sum(x.steps.env_steps for x in fragments), versions=versions)

    def blocks(self, fragments: list[Fragment]) -> Iterator[tuple[str, Batch]]:
        """The runs of one length make one block."""
        for policy, part in (each for x in fragments for each in x.steps.parts.items()):
            lengths, rows = part["lengths"], {key: x for key, x in part.items() if key != "lengths"}
            starts = lengths.cumsum() - lengths
            for length in np.unique(lengths):
                index = starts[lengths == length] + np.arange(length)[:, None]
                yield policy, Batch(take(rows, index))


def _pad(parts: list[Nest]) -> Batch:
    """`[time, batch]`, with a column for each run.

    Short ones are padded in front, so that each ends at the last row, where returns bootstrap.
    """
    try:
        rows = concatenate(parts)
    except ValueError as error:
        raise ValueError(f"Every step must have extras of the same form: {error}") from None
    lengths = rows.pop("lengths")
    within = np.arange(lengths.max())[:, None] - (lengths.max() - lengths)
    batch = Batch(take(rows, lengths.cumsum() - lengths + within.clip(0)))
    batch.valid = within >= 0
    batch.reward *= batch.valid
    batch.terminated &= batch.valid
    batch.truncated |= ~batch.valid
    return batch

"""The fragments of a MultiAgentLoop, in which each agent has its own number of steps.

One policy's part travels as rows, agent after agent, with the `lengths` of those runs.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncrl.data import Batch, concatenate, take


def join(fragments: list[dict[str, Any]]) -> dict[str, Batch]:
    """A batch for each policy that has steps in any of them."""
    policies = dict.fromkeys(policy for parts in fragments for policy in parts)
    return {key: _pad([parts[key] for parts in fragments if key in parts]) for key in policies}


def _pad(parts: list[dict[str, Any]]) -> Batch:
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


def blocks(part: dict[str, Any]) -> Iterator[Batch]:
    """A `[time, batch]` for each length of run, with no padding."""
    lengths, rows = part["lengths"], {key: x for key, x in part.items() if key != "lengths"}
    starts = lengths.cumsum() - lengths
    for length in np.unique(lengths):
        yield Batch(take(rows, starts[lengths == length] + np.arange(length)[:, None]))

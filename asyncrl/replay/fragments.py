"""Turns the fragments that actors send into batches.

A fragment is `algo.rollout` steps of one Loop, as `[time, width]` with a column for each env.
Several travel side by side. Within an episode `next_obs` is the following `obs`, so only the other
values of `next_obs` are sent. The same goes for `next_action_mask`.
"""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from asyncrl.data import DEFAULT_MODULE, Batch, Nest, assign, concatenate, map_nest, take
from asyncrl.lazy import Deferred, LazyBatch
from asyncrl.records import Label, Round, Shipment


class Fragment(NamedTuple):
    label: Label
    steps: Nest
    """With `columns`, these are the steps of the whole shipment."""
    columns: range = range(0)
    finals: Nest = None
    """The `next_obs` at each of the `boundaries` of `steps`, which has no such field itself."""


class FragmentFormat:
    """Reads the fragments of a Loop or a VectorLoop. Other kinds of Loop have subclasses."""

    def unpack(self, shipment: Shipment) -> list[Fragment]:
        batch = Batch(shipment.steps)
        finals, width = batch.pop("next_obs"), batch.reward.shape[1] // len(shipment.labels)
        if "action_mask" in batch:
            ends = np.nonzero(boundaries(batch))
            batch.next_action_mask = _following(batch.action_mask, ends, batch.next_action_mask)
        return [
            Fragment(label, batch, range(i * width, (i + 1) * width), finals)
            for i, label in enumerate(shipment.labels)
        ]

    def outline(self, steps: Nest, fields: Collection[str]) -> Nest:
        """A shipment's steps with no arrays but those of these fields. They unpack as before."""
        return {name: x if name in fields else {} for name, x in steps.items()}

    def join(self, fragments: list[Fragment]) -> Round:
        """A round with the fragments' batches, the count of their steps, and their versions."""
        batch = _side_by_side(fragments)
        count = int(batch.valid.sum()) if "valid" in batch else batch.reward.size
        return Round({DEFAULT_MODULE: batch}, count, versions=batch.version[0])

    def blocks(self, fragments: list[Fragment]) -> Iterator[tuple[str, Batch]]:
        """For replay: policies, each with `[time, batch]` steps that have no padding."""
        yield DEFAULT_MODULE, Batch(_side_by_side(fragments))


class Joined(LazyBatch):
    """A batch whose `next_obs` is made where it is read, which for a Learner is on its device."""

    def __getitem__(self, key: str) -> Nest:
        if key == "obs":
            self.get("next_obs")  # First, because the reader may change `obs` in place.
        return super().__getitem__(key)


def boundaries(steps: dict[str, Nest]) -> np.ndarray:
    """Where `next_obs` is not the following `obs`: at the end of an episode or of the fragment."""
    ends = steps["terminated"] | steps["truncated"]
    ends[-1] = True
    return ends


def _side_by_side(fragments: list[Fragment]) -> Batch:
    """The fragments keep their order. Neighbours from one shipment are taken in one slice."""
    parts, finals, ends, start = [], [], [], 0
    for _, (fragment, *others) in itertools.groupby(fragments, lambda x: id(x.steps)):
        columns = [column for each in (fragment, *others) for column in each.columns]
        times, among = np.nonzero(boundaries(fragment.steps))
        places = np.full(fragment.steps.reward.shape[1], -1)
        places[columns] = start + np.arange(len(columns))
        kept, start = np.flatnonzero(places[among] >= 0), start + len(columns)
        ends.append((times[kept], places[among[kept]]))
        finals.append(take(fragment.finals, kept))
        in_a_row = columns == list(range(columns[0], columns[-1] + 1))
        chosen = slice(columns[0], columns[-1] + 1) if in_a_row else columns
        parts.append(take(fragment.steps, np.s_[:, chosen]))
    try:
        steps = map_nest(np.ascontiguousarray, concatenate(parts, 1) if parts[1:] else parts[0])
    except ValueError as error:
        raise ValueError(f"Every step must have extras of the same form: {error}") from None
    next_obs = Deferred(_following, steps["obs"], concatenate(ends), concatenate(finals))
    return Joined(steps, next_obs=next_obs)


def _following(nest: Nest, ends: tuple[np.ndarray, ...], finals: Nest) -> Nest:
    """Each step's successor, but `finals` at `ends`. They may be arrays or tensors."""
    result = map_nest(lambda x: np.roll(x, -1, 0) if type(x) is np.ndarray else x.roll(-1, 0), nest)
    assign(result, ends, finals)
    return result

"""Fragments as they travel, and as the learner sees them.

A fragment is `rollout` steps of one Loop, as `[time, width]` with a column per env. Several travel
side by side. Within an episode `next_obs` is the following `obs`, so only the others are sent.
So it is with `next_action_mask`.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from asyncrl.data import Batch, Nest, assign, concatenate, map_nest, take
from asyncrl.lazy import Deferred, LazyBatch
from asyncrl.tally import Tally

Episode = tuple[Any, ...]
"""An env's own return and length. Two dicts may follow: the returns by policy if there are several
agents, and the chosen keys of its last `info`."""


def make_episode(score: float, length: int, outcome: dict[str, float]) -> Episode:
    """Of an env with one agent."""
    return (score, length, {}, outcome) if outcome else (score, length)


def returns_by_policy(episodes: list[Episode]) -> dict[str, float]:
    """Each policy's mean, over the episodes that it played in."""
    tally = Tally()
    for episode in episodes:
        for policy, score in episode[2].items() if len(episode) > 2 else ():
            tally.add(f"return_mean/{policy}", score)
    return dict(sorted(tally.take_means().items()))


class Fragment(NamedTuple):
    ticket: int
    """The policy version at its admission. None of its actions is from an older one."""
    episodes: list[Episode]
    """Those that ended in it."""
    steps: Any
    """These are shared with the fragments that it travelled with."""
    columns: range
    finals: Nest = None
    """The `next_obs` at each of the `boundaries` of `steps`, which has none of its own."""
    env_steps: int = 0
    """Of a MultiAgentLoop's, whose rows do not show it."""


class Joined(LazyBatch):
    """Its `next_obs` is made where it is read, which for a Learner is on its device."""

    def __getitem__(self, key: str) -> Nest:
        if key == "obs":
            self.get("next_obs")  # First, because the reader may change `obs` in place.
        return super().__getitem__(key)


def boundaries(steps: dict[str, Any]) -> np.ndarray:
    """Where `next_obs` is not the following `obs`: at the end of an episode or of the fragment."""
    ends = steps["terminated"] | steps["truncated"]
    ends[-1] = True
    return ends


def count_steps(steps: dict[str, Any]) -> int:
    return int(steps["valid"].sum()) if "valid" in steps else steps["reward"].size


def unpack(steps: dict[str, Any], labels: list[tuple[int, list[Episode]]]) -> list[Fragment]:
    """The fragments of one shipment, given the ticket and the episodes of each."""
    batch = Batch(steps)
    finals, width = batch.pop("next_obs"), batch.reward.shape[1] // len(labels)
    if "action_mask" in batch:
        ends = np.nonzero(boundaries(batch))
        batch.next_action_mask = _following(batch.action_mask, ends, batch.next_action_mask)
    return [
        Fragment(ticket, episodes, batch, range(i * width, (i + 1) * width), finals)
        for i, (ticket, episodes) in enumerate(labels)
    ]


def join(fragments: list[Fragment]) -> Batch:
    """Fragments side by side and in order, with one slice for neighbours that came together."""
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


def _following(nest: Nest, ends: Any, finals: Nest) -> Nest:
    """Each step's successor, but `finals` at `ends`. They may be arrays or tensors."""
    result = map_nest(lambda x: np.roll(x, -1, 0) if type(x) is np.ndarray else x.roll(-1, 0), nest)
    assign(result, ends, finals)
    return result

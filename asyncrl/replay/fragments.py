"""Fragments as they travel, and as the learner sees them.

A fragment is `rollout` steps of one Loop, as `[time, width]` with a column per env. Several travel
side by side. Within an episode `next_obs` is the following `obs`, so only the others are sent.
So it is with `next_action_mask`.
"""

from typing import Any, NamedTuple

import numpy as np

from asyncrl.data import Batch, assign, map_nest, take
from asyncrl.tally import Tally

Episode = tuple[Any, ...]
"""An env's own return and length. With several agents, also a dict of the returns by policy."""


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
    for key in steps.keys() & {"obs", "action_mask"}:
        batch[f"next_{key}"] = map_nest(lambda array: np.roll(array, -1, axis=0), batch[key])
        assign(batch[f"next_{key}"], boundaries(batch), steps[f"next_{key}"])
    width = batch.reward.shape[1] // len(labels)
    return [
        Fragment(ticket, episodes, batch, range(i * width, (i + 1) * width))
        for i, (ticket, episodes) in enumerate(labels)
    ]


def join(fragments: list[Fragment]) -> Batch:
    """Fragments side by side, with one slice of each shipment that they came in."""
    shipments: dict[int, tuple[Batch, list[int]]] = {}
    for fragment in fragments:
        shipments.setdefault(id(fragment.steps), (fragment.steps, []))[1].extend(fragment.columns)
    parts = [
        steps if len(columns) == steps.reward.shape[1] else take(steps, np.s_[:, columns])
        for steps, columns in shipments.values()
    ]
    if len(parts) == 1:
        return Batch(parts[0])
    try:
        return Batch(map_nest(lambda *arrays: np.concatenate(arrays, axis=1), *parts))
    except ValueError as error:
        raise ValueError(f"Every step must have extras of the same form: {error}") from None

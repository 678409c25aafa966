"""Learning curves, with intervals over seeds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncrl.runs.entries import Entry
from asyncrl.runs.groups import Group, are_even
from asyncrl.runs.intervals import Estimate, estimate

AXES = {"env_steps": "env steps", "seconds": "seconds of training"}

_POINTS = 100
_RESAMPLES = 2000

Curves = Mapping[Entry, np.ndarray]


class Series(NamedTuple):
    """What a figure shows of a group: a curve, or a single score if `x` is None."""

    label: str
    x: Any
    estimate: Estimate
    tasks: Sequence[np.ndarray]
    """The values of each run: `[points, seeds]` or `[seeds]` for each task."""


def points(rows: Sequence[Mapping[str, Any]], x: str, y: str) -> np.ndarray:
    """`[2, points]`. An evaluation stands at the step of its weights, not of the row it is in."""
    x = "eval/env_steps" if x == "env_steps" and y.startswith("eval/") else x
    pairs = [(row.get(x), row.get(y)) for row in rows]
    numbers = [pair for pair in pairs if all(map(is_number, pair))]
    return np.array(sorted(dict(numbers).items()), float).reshape(-1, 2).T


def is_number(value: object) -> bool:
    """Not NaN, and small enough to take sums of."""
    return isinstance(value, int | float) and abs(value) < 1e300


def band(label: str, tasks: Sequence[Sequence[np.ndarray]]) -> Series:
    """Of the curves of each task, only where all have values, so that no seed drops out."""
    every = [x for curves in tasks for x, _ in curves]
    low, high = max(x[0] for x in every), min(x[-1] for x in every)
    grid = np.unique(np.concatenate(every))
    grid = grid[(low <= grid) & (grid <= high)]
    if len(every) > 1 and len(grid) > _POINTS:
        grid = np.linspace(low, high, _POINTS)
    values = [np.stack([np.interp(grid, x, y) for x, y in curves], -1) for curves in tasks]
    return Series(label, grid, estimate(values, _RESAMPLES) if grid.size else Estimate(), values)


def overlap(curves: Sequence[np.ndarray]) -> bool:
    """Whether they have a `band`."""
    return bool(curves) and max(x[0, 0] for x in curves) <= min(x[0, -1] for x in curves)


def choose(groups: Sequence[Group], curves: Curves, metric: str) -> Iterator[str]:
    """Leave in each group the runs to draw, and say how its curve falls short of them."""
    for each in groups:
        if unfinished := not each.counted:  # They have no others to cut short.
            each.count(metric, unfinished)
        each.left_out |= {x: f"no curve of {metric}" for x in each.counted if not curves[x].size}
        each.counted = [x for x in each.counted if curves[x].size]
        if not each.counted:
            continue
        if unfinished:
            yield f"{each.title} has no finished run with a score, so its curve is of the others."
        ends = [curves[x][0, -1] for x in each.counted]
        if not overlap([curves[x] for x in each.counted]):
            yield f"{each.title} has no curve: one of its runs ends before another has a value."
        elif not are_even(ends):
            yield (
                f"The curve of {each.title} ends with its shortest run, at {min(ends):,.7g}. "
                f"Its longest goes on to {max(ends):,.7g}."
            )


def series(groups: Sequence[Group], curves: Curves) -> list[Series]:
    found = [band(x.label, [[curves[run] for run in x.counted]]) for x in groups if x.counted]
    return [each for each in found if each.x.size]

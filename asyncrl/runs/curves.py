"""Turns the metrics of several seeds into learning curves with intervals, for `asyncrl runs plot`
and the web registry. One run's curve is an array `[2, points]` of x values and y values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from asyncrl.runs.entries import Entry
from asyncrl.runs.groups import Group, are_even
from asyncrl.runs.intervals import Estimate, estimate

AXES = {"env_steps": "env steps", "seconds": "seconds of training"}

_POINTS = 100
_RESAMPLES = 2000

Curves = Mapping[Entry, np.ndarray]


class Series(NamedTuple):
    """What a figure shows of one group of seeds: a curve, or a single score if `x` is None."""

    label: str
    x: Any
    estimate: Estimate
    tasks: Sequence[np.ndarray]
    """The values of each run: `[points, seeds]` or `[seeds]` for each task."""


def points(rows: Sequence[Mapping[str, object]], x: str, y: str) -> np.ndarray:
    """One run's curve. An evaluation is placed at the step of the weights that it scored."""
    x = "eval/env_steps" if x == "env_steps" and y.startswith("eval/") else x
    pairs = [(row.get(x), row.get(y)) for row in rows]
    numbers = {at: value for at, value in pairs if is_number(at) and is_number(value)}
    return np.array(sorted(numbers.items()), float).reshape(-1, 2).T


def is_number(value: object) -> TypeGuard[float]:
    """Whether the value is a number that is not NaN and is small enough to be summed."""
    return isinstance(value, int | float) and abs(value) < 1e300


def band(label: str, tasks: Sequence[Sequence[np.ndarray]]) -> Series:
    """Combine the seeds' curves of each task, over the range of x that every curve covers."""
    every = [x for curves in tasks for x, _ in curves]
    low, high = max(x[0] for x in every), min(x[-1] for x in every)
    grid = np.unique(np.concatenate(every))
    grid = grid[(low <= grid) & (grid <= high)]
    if len(every) > 1 and len(grid) > _POINTS:
        grid = np.linspace(low, high, _POINTS)
    values = [np.stack([np.interp(grid, x, y) for x, y in curves], -1) for curves in tasks]
    return Series(label, grid, estimate(values, _RESAMPLES) if grid.size else Estimate(), values)


def overlap(curves: Sequence[np.ndarray]) -> bool:
    """Whether there is a range of x that all the curves cover."""
    return bool(curves) and max(x[0, 0] for x in curves) <= min(x[0, -1] for x in curves)


def choose(groups: Sequence[Group], curves: Curves, metric: str) -> Iterator[str]:
    """Reduce each group's `counted` to the runs that can be drawn, and yield notes for a reader."""
    for each in groups:
        if unfinished := not each.counted:  # No finished run's curve can be cut short.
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

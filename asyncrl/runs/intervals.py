"""The interquartile mean (IQM) and its stratified bootstrap interval, by which seeds are compared.

Agarwal et al. 2021, Deep Reinforcement Learning at the Edge of the Statistical Precipice.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncrl.extras import require

FEWEST_SEEDS = 3
"""Resampling two scores gives only their range, which misses the truth half the time."""
ENOUGH_SEEDS = 10
"""With fewer seeds than this, a bootstrap interval is much too narrow."""

_VALUES_AT_ONCE = 1_000_000


class Estimate(NamedTuple):
    """An IQM and its interval. Each is a number, an array over a curve's points, or None."""

    iqm: Any = None
    low: Any = None
    high: Any = None


def iqm(*tasks: np.ndarray, axis: int = -1) -> Any:
    """The mean of all runs but the lowest and the highest quarter. Each task is `[..., seeds]`.

    With as many seeds in each task, this is `scipy.stats.trim_mean(runs, 0.25)`. Otherwise runs
    are weighted, so that a task does not count for more because it has more seeds.
    """
    values = np.moveaxis(np.concatenate(tasks, axis), axis, -1)
    counts = [x.shape[axis] for x in tasks]
    weights = np.repeat([float(math.lcm(*counts) // n) for n in counts], counts)  # Whole numbers.
    order, cut = values.argsort(), len(weights) // 4 * weights.mean()
    kept = np.diff(weights[order].cumsum(-1).clip(cut, weights.sum() - cut), prepend=cut)
    ordered = np.take_along_axis(values, order, -1)
    middle = ordered[..., len(weights) // 2]  # So that equal scores give exactly that score.
    return middle + np.average(ordered - middle[..., None], -1, kept)


def estimate(tasks: Sequence[np.ndarray], resamples: int = 10_000) -> Estimate:
    """The IQM with its 95% percentile interval. Each task's seeds are resampled separately."""
    if min(x.shape[-1] for x in tasks) < FEWEST_SEEDS:
        return Estimate(iqm(*tasks))
    result = require("scipy.stats", "An interval").bootstrap(
        tasks,
        iqm,
        axis=-1,
        method="percentile",
        n_resamples=resamples,
        batch=max(1, _VALUES_AT_ONCE // sum(x.size for x in tasks)),
        rng=np.random.default_rng(0),
    )
    return Estimate(iqm(*tasks), *result.confidence_interval)

import itertools
import math
import random

import numpy as np
import pytest
import scipy.stats

from asyncrl.runs import curves
from asyncrl.runs.intervals import estimate, iqm


def naive_iqm(scores):
    cut = len(scores) // 4
    kept = sorted(scores)[cut : len(scores) - cut]
    return sum(kept) / len(kept)


@pytest.mark.parametrize(("tasks", "seeds"), [(1, 1), (1, 3), (1, 4), (1, 7), (3, 5), (26, 10)])
def test_the_iqm_is_the_mean_without_the_outer_quarters(tasks, seeds):
    scores = np.random.default_rng(seeds).lognormal(size=(tasks, seeds))
    assert iqm(*scores) == pytest.approx(naive_iqm(list(scores.flat)))
    assert iqm(*scores) == pytest.approx(scipy.stats.trim_mean(scores, 0.25, axis=None))


def test_a_task_with_more_seeds_counts_no_more():
    few, many = [0.0, 0.1, 0.3], [1.0, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 1.9, 9.0]
    assert iqm(np.array(few), np.array(many)) == pytest.approx(naive_iqm(few * 6 + many * 2))


def test_the_interval_is_that_of_every_possible_resample():
    scores = [1.0, 2.0, 4.0, 8.0, 30.0]
    every = sorted(map(naive_iqm, itertools.product(scores, repeat=5)))
    _, low, high = estimate([np.array(scores)])
    for found, share in ((low, 0.025), (high, 0.975)):
        least, most = (every[int((share + x) * len(every))] for x in (-0.005, 0.005))
        assert least - 1e-9 <= found <= most + 1e-9


def test_seeds_are_resampled_within_each_task():
    chance = random.Random(0)
    tasks = [[chance.gauss(level, 1) for _ in range(6)] for level in (0, 2, 10)]
    draws = ([x for own in tasks for x in chance.choices(own, k=6)] for _ in range(10_000))
    expected = np.percentile(list(map(naive_iqm, draws)), [2.5, 97.5])
    assert estimate(np.array(tasks))[1:] == pytest.approx(expected, abs=0.05)
    assert estimate([np.full(3, 0.1), np.full(3, 0.1)]) == (0.1, 0.1, 0.1)
    assert estimate([np.zeros(4), np.ones(4)]) == pytest.approx((0.5, 0.5, 0.5))


def test_a_task_with_two_seeds_leaves_no_interval():
    assert estimate([np.array([1.0, 3.0]), np.full(5, 2.0)]) == (pytest.approx(2), None, None)


def test_a_band_covers_only_where_every_seed_has_been():
    lines = [np.array([[x, 10 + x], [x * x, x * (10 + x)]], float) for x in (1, 2, 3)]
    _, grid, (middle, low, high), _ = curves.band("", [lines])
    assert list(grid) == [3, 11]
    assert np.array([low, middle, high]) == pytest.approx(np.outer([1, 2, 3], grid))


def test_a_curve_is_in_order_and_has_only_numbers():
    values = [(3, 1), (1, 2), (2, None), (4, math.nan), (5, math.inf), (6, "7"), (3, 4)]
    rows = [{"env_steps": 9, "eval/env_steps": x, "eval/score": y} for x, y in values]
    assert curves.points(rows, "env_steps", "eval/score").tolist() == [[1, 3], [2, 4]]

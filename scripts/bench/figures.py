"""The arithmetic of the results."""

import math
import statistics
from typing import Any

import numpy as np
from job import SOLVED
from window import Window


def of_window(window: Window, began: float) -> dict[str, Any]:
    """Times are from `began`, when the shell started the run."""
    start, (steps, _, last_score) = window.start, window.curve[-1]
    scored = [[x[0], x[1] - began, x[2]] for x in window.curve if x[2] is not None]
    return {
        "steps_per_second": (steps - start[0]) / window.elapsed if window.elapsed else None,
        "warm_up": start[1] - began if start else None,
        "timed": window.elapsed,
        "steps": steps,
        "return_mean": last_score,
        "solved": next((seconds for _, seconds, score in scored if score >= SOLVED), None),
    }


def spread(runs: list[dict[str, Any]], figure: str) -> tuple[float, float, float]:
    """The median, least and greatest. A run that never got there took for ever."""
    values = [math.inf if run[figure] is None else run[figure] for run in runs]
    return statistics.median(values), min(values), max(values)


def interval(values: Any) -> tuple[Any, Any]:
    """The mean over the first axis, and the half-width of its 95% Student's t interval."""
    from scipy import stats  # Here, because an offline machine with a GPU may lack it.

    mean, count = np.mean(values, axis=0), len(values)
    if count < 2:
        return mean, mean * math.nan
    return mean, stats.t.ppf(0.975, count - 1) * np.std(values, axis=0, ddof=1) / math.sqrt(count)

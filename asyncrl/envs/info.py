"""Reads `run.info_keys` from the `info` of an episode's last step, as numbers to log."""

import math
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from asyncrl.records import Episode

SUCCESS = "is_success"
PREFIX = "info/"
_FINAL = "final_info"

Outcome = dict[str, float]


def read(info: object, keys: Sequence[str]) -> Outcome:
    if not (info and isinstance(info, Mapping)):
        return {}
    numbers = ((key, _number(key, info[key])) for key in keys if info.get(key) is not None)
    # A NaN stands for no value, and an infinite one would be all that a mean showed.
    return {key: x for key, x in numbers if math.isfinite(x)}


def keys_in(info: object, keys: Sequence[str]) -> list[str]:
    """The keys that a vector env's `info` may have for some row."""
    return [x for x in keys if x in info or _FINAL in info] if isinstance(info, Mapping) else []


def read_row(info: Any, keys: Sequence[str], row: int, width: int, over: bool) -> Outcome:
    """`read` for one row. If its episode is `over`, the rest of `info` may be of the next one."""
    info = info[_FINAL] if over and info.get(_FINAL) is not None else info
    if not isinstance(info, Mapping):  # A dict for each env.
        return read(info[row], keys)
    given = [key for key in keys if key in info and _has_rows(key, info[key], width)]
    return read({k: info[k][row] for k in given if f"_{k}" not in info or info[f"_{k}"][row]}, keys)


def info_of_row(info: Mapping[str, Any], row: int, over: bool) -> dict[str, Any]:
    """All that one env of a Gymnasium vector env gave. `over` is as for `read_row`."""
    info = info[_FINAL] if over and _FINAL in info else info
    given = (key for key in info if f"_{key}" in info and info[f"_{key}"][row])
    return {
        key: info_of_row(x, row, False) if isinstance(x := info[key], Mapping) else x[row]
        for key in given
    }


def read_tensors(info: Any, keys: Sequence[str], like: torch.Tensor) -> dict[str, torch.Tensor]:
    """Copies on the device of `like`, which has a row per env. NaN is where there is no value."""
    info = info[_FINAL] if isinstance(info.get(_FINAL), Mapping) else info
    columns = {}
    for key in (key for key in keys if key in info and _has_rows(key, info[key], len(like))):
        try:
            column = torch.as_tensor(info[key]).to(like, copy=True).reshape(like.shape)
        except (TypeError, ValueError, RuntimeError):
            _leave_out(key, "a number for each env")
            continue
        if (given := info.get(f"_{key}")) is not None:
            column = column.where(torch.as_tensor(given, device=like.device), math.nan)
        columns[key] = column
    return columns


def mean(outcomes: Iterable[Mapping[str, float]]) -> Outcome:
    """The mean of each key, over the outcomes that have it."""
    values: dict[str, list[float]] = {}
    for outcome in outcomes:
        for key, x in outcome.items():
            values.setdefault(key, []).append(x)
    return {key: statistics.fmean(x) for key, x in values.items()}


def metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """The means of the episodes' `info`, and of each policy's score, by their names as metrics.

    An episode that does not report success has failed, as when a time limit cuts it off.
    """
    outcomes = [dict(episode.info) for episode in episodes]
    if any(SUCCESS in outcome for outcome in outcomes):
        outcomes = [{SUCCESS: 0.0} | outcome for outcome in outcomes]
    groups = {"return_mean/": mean(x.by_policy for x in episodes), PREFIX: mean(outcomes)}
    return {prefix + key: x for prefix, means in groups.items() for key, x in sorted(means.items())}


def _number(key: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        _leave_out(key, "one number")
        return math.nan


def _has_rows(key: str, column: Any, width: int) -> bool:
    shape = (len(column),) if isinstance(column, list | tuple) else getattr(column, "shape", ())
    if not (fits := tuple(shape[:1]) == (width,)):
        _leave_out(key, "a number for each env")
    return fits


def _leave_out(key: str, wanted: str) -> None:
    warnings.warn(f"info[{key!r}] is not {wanted}, so it is not logged.", stacklevel=1)

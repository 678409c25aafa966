"""Which scores may stand on a leaderboard."""

import contextlib
import re
from collections.abc import Callable

import msgspec

from asyncrl.errors import ConfigError
from asyncrl.registry import limited_yaml, store
from asyncrl.runs.record import Record

Reader = Callable[[Record, str], bytes]
"""Gives a file of a run."""


def score_of(own: Record, trained: Record | None, read: Reader) -> float | None:
    """An evaluation counts if it played whole episodes with the policy that its run has now."""
    if own.outcome.status == "failed" or own.kind == "recording":
        return None
    if own.kind == "evaluation":
        other_opponents = any(x.role.endswith("init_from") for x in own.inputs)
        if other_opponents or (trained and _is_earlier(own, trained)) or _was_cut_off(own, read):
            return None
    return own.outcome.return_mean


def _is_earlier(own: Record, trained: Record) -> bool:
    resumed = len(trained.starts) > 1 and own.created < trained.starts[-1].time
    saved = (re.fullmatch(r"checkpoints/step-(\d{1,30})\.pt", path) for path in trained.artifacts)
    last = max((int(x[1]) for x in saved if x), default=None)
    return resumed or (last is not None and own.outcome.env_steps != last)


def _was_cut_off(own: Record, read: Reader) -> bool:
    with contextlib.suppress(msgspec.DecodeError, ConfigError, LookupError, TypeError):
        summary = msgspec.json.decode(read(own, "summary.json"), type=dict)
        if "cut_off" in summary:
            return bool(summary["cut_off"])
        # Earlier evaluations do not say.
        config = limited_yaml.load(read(own, "config.yaml"), own.id, store.LARGEST_CONFIG)
        return config["eval"]["max_steps"] in summary["lengths"]
    return False

"""Decides which scores may stand on a leaderboard, whenever the database stores a run."""

import re
from collections.abc import Mapping

from asyncrl.runs import parents
from asyncrl.runs.entries import Entry
from asyncrl.runs.record import Record


def scores(
    records: Mapping[str, Record], entries: Mapping[str, Entry], subject: str
) -> dict[str, float | None]:
    """The scores of the trained run `subject` and of its evaluations, by id.

    A score that may not stand is None. A stochastic evaluation stands only on a leaderboard where
    the run has no other score.
    """
    fair = [x for x in records.values() if _is_fair(x, entries[x.id], records.get(subject))]
    boards = {x.env for x in fair if not entries[x.id].stochastic}
    ranked = [x for x in fair if not (entries[x.id].stochastic and x.env in boards)]
    return dict.fromkeys(records) | {x.id: x.outcome.return_mean for x in ranked}


def _is_fair(own: Record, entry: Entry, trained: Record | None) -> bool:
    """An evaluation is fair if it played whole episodes with its run's latest weights."""
    if entry.score is None or own.outcome.status == "failed" or own.kind == "recording":
        return False
    if own.kind != "evaluation":
        return True
    named = any(parents.names_weights(x.role) for x in own.inputs)
    other_opponents = named or parents.loose_weights(own, own.artifacts)
    return not (
        other_opponents or entry.cut_off or (trained and _played_other_weights(own, trained))
    )


def _played_other_weights(own: Record, trained: Record) -> bool:
    resumed = len(trained.starts) > 1 and own.created < trained.starts[-1].time
    saved = (re.fullmatch(r"checkpoints/step-(\d{1,30})\.pt", path) for path in trained.artifacts)
    last = max((int(x[1]) for x in saved if x), default=None)
    used, hashes = own.input("evaluated"), {None, *(x.sha256 for x in trained.artifacts.values())}
    foreign = used is not None and not used.file and used.sha256 not in hashes
    return resumed or foreign or (last is not None and own.outcome.env_steps != last)

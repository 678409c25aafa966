"""Which scores may stand on a leaderboard."""

import re
from collections.abc import Mapping

from asyncrl.runs import parents
from asyncrl.runs.entries import Entry
from asyncrl.runs.record import Record


def scores(
    records: Mapping[str, Record], entries: Mapping[str, Entry], subject: str
) -> dict[str, float | None]:
    """Of a trained run and its evaluations, by id. A score is None if it may not stand.

    A stochastic evaluation stands only where its run has no other score.
    """
    fair = [x for x in records.values() if _is_fair(x, entries[x.id], records.get(subject))]
    boards = {x.env for x in fair if not entries[x.id].stochastic}
    ranked = [x for x in fair if not (entries[x.id].stochastic and x.env in boards)]
    return dict.fromkeys(records) | {x.id: x.outcome.return_mean for x in ranked}


def _is_fair(own: Record, entry: Entry, trained: Record | None) -> bool:
    """An evaluation is if it played whole episodes with the policy that its run has now."""
    if entry.score is None or own.outcome.status == "failed" or own.kind == "recording":
        return False
    if own.kind != "evaluation":
        return True
    named = any(parents.names_weights(x.role) for x in own.inputs)
    other_opponents = named or parents.loose_weights(own, own.artifacts)
    return not (other_opponents or entry.cut_off or (trained and _is_of_others(own, trained)))


def _is_of_others(own: Record, trained: Record) -> bool:
    """Whether it played other weights than the last of that run."""
    resumed = len(trained.starts) > 1 and own.created < trained.starts[-1].time
    saved = (re.fullmatch(r"checkpoints/step-(\d{1,30})\.pt", path) for path in trained.artifacts)
    last = max((int(x[1]) for x in saved if x), default=None)
    used, hashes = own.input("evaluated"), {None, *(x.sha256 for x in trained.artifacts.values())}
    foreign = used is not None and not used.file and used.sha256 not in hashes
    return resumed or foreign or (last is not None and own.outcome.env_steps != last)

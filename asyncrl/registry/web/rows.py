"""The rows of the registry's tables: runs and groups of seeds, with what tells them apart."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from asyncrl.registry.web.database import Database
from asyncrl.registry.web.listing import SORTS, Listed, Search
from asyncrl.runs.entries import Entry
from asyncrl.runs.groups import Group, differing, value
from asyncrl.runs.intervals import Estimate, estimate

_RELATIVES = 50
_SETTINGS_SHOWN = 4


class RunRow(NamedTuple):
    entry: Entry
    group: str
    notes: str
    settings: list[str]
    """Some in which the registry's runs of this algorithm and env differ."""


class GroupRow(NamedTuple):
    id: str
    group: Group
    estimate: Estimate
    first: RunRow
    notes: str


def of_ids(database: Database, ids: Sequence[str]) -> list[RunRow]:
    return of_runs(database, database.listed(ids))


def of_runs(database: Database, runs: Sequence[Listed]) -> list[RunRow]:
    @functools.cache
    def varied(*family: str) -> list[str]:
        algorithm, env, kind = family
        own = [x for x in runs if (x.entry.algorithm, x.entry.task, x.entry.kind) == family]
        found = [
            x.entry.settings for x in own + database.relatives(algorithm, env, kind, _RELATIVES)
        ]
        return sorted(differing(found), key=lambda key: (-len({x.get(key) for x in found}), key))

    def row(run: Listed) -> RunRow:
        x = run.entry
        kinds = ["training", x.kind] if x.source == "evaluation" else [x.kind]
        keys = list(dict.fromkeys(k for kind in kinds for k in varied(x.algorithm, x.task, kind)))
        shown = [f"{key}={value(x, key)}" for key in keys[:_SETTINGS_SHOWN]]
        return RunRow(x, run.group, run.notes, shown + ["…"] * (len(keys) > len(shown)))

    return [row(x) for x in runs]


def of_groups(
    database: Database, search: Search, start: int, limit: int
) -> tuple[list[GroupRow], int]:
    """One page of them, and how many there are."""
    members, sort = defaultdict(list), SORTS[search.sort]
    for run in database.search_groups(search):
        members[run.group].append(run)
    groups = [Group(id, own[0].entry.task, [x.entry for x in own]) for id, own in members.items()]
    for each in groups:
        each.count()
    shown = sorted(groups, key=sort.key, reverse=sort.reverse)[start : start + limit]
    firsts = of_runs(database, [members[x.label][0] for x in shown])
    rows = []
    for each, first in zip(shown, firsts, strict=True):
        notes = dict.fromkeys(x.notes for x in members[each.label] if x.notes)
        rows.append(GroupRow(each.label, each, score(each), first, "\n".join(notes)))
    return rows, len(groups)


def score(group: Group) -> Estimate:
    return estimate([group.scores]) if group.counted else Estimate()

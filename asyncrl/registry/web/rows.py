"""Builds the rows of the tables on the registry's pages, for single runs and for groups of
seeds."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncrl.registry.web.database import Database
from asyncrl.registry.web.differences import Family, Settings
from asyncrl.registry.web.listing import SORTS, Listed, Search
from asyncrl.runs.groups import Group
from asyncrl.runs.intervals import Estimate, estimate

_RELATIVES = 50


@dataclass
class RunRow(Listed):
    settings: list[str]
    """The settings that tell the run from the others of its algorithm and env."""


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
    def settings(algorithm: str, env: str, kind: str) -> list[Settings]:
        """The settings of each group among these runs, and of the registry's latest groups."""
        wanted = algorithm, env, kind
        own = [x for x in runs if (x.entry.algorithm, x.entry.task, x.entry.kind) == wanted]
        found = database.relatives(algorithm, env, kind, _RELATIVES) + own
        return list({x.group: x.entry.settings for x in found}.values())

    @functools.cache
    def family(algorithm: str, env: str, kinds: tuple[str, ...]) -> Family:
        return Family(settings(algorithm, env, kind) for kind in kinds)

    def row(run: Listed) -> RunRow:
        x = run.entry
        kinds = ("training", x.kind) if x.source == "evaluation" else (x.kind,)
        return RunRow(x, run.group, run.notes, family(x.algorithm, x.task, kinds).words(x))

    return [row(x) for x in runs]


def of_groups(database: Database, search: Search, start: int, limit: int) -> list[GroupRow]:
    """One page of the groups that have a run which matches the search."""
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
    return rows


def score(group: Group) -> Estimate:
    return estimate([group.scores]) if group.counted else Estimate()

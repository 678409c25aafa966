"""Gathers what the registry's /compare page shows of the ticked runs: scores, settings and
curves."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
from fastapi import HTTPException, Query

from asyncrl.errors import ConfigError, suggest
from asyncrl.registry.web import rows
from asyncrl.registry.web.database import Database
from asyncrl.runs import curves, groups
from asyncrl.runs.entries import Entry
from asyncrl.runs.figures import Panel
from asyncrl.runs.groups import Group
from asyncrl.runs.metrics import Row
from asyncrl.runs.record import Record

METRICS = "metrics.jsonl"

_MOST_RUNS = 200
_MOST_ENVS = 12
_LARGEST_PLOTTED = 50_000_000
"""The limit in bytes on the metrics of all the runs in one figure."""
_VALUES = {"return_mean": "training return", "eval/return_mean": "evaluation return"}


@dataclass
class Choice:
    """The ids of the runs, and of the groups of seeds, that a reader has ticked."""

    run: Annotated[Sequence[str], Query(max_length=_MOST_RUNS)] = ()
    group: Annotated[Sequence[str], Query(max_length=_MOST_RUNS)] = ()


class Comparison:
    def __init__(self, database: Database, choice: Choice, apart: bool | None, metric: str) -> None:
        """`apart` shows each run by itself. By default, three or more runs are grouped."""
        members = {x: members_of(database, x) for x in choice.group}
        records = _records(database, [*choice.run, *(x for ids in members.values() for x in ids)])
        self.rows = {x.entry: x for x in rows.of_ids(database, list(records))}
        self.apart = len(records) <= 2 and not choice.group if apart is None else apart
        self.groups = _groups(list(self.rows), self.apart)
        """The groups, by the letter that stands for each on the page."""
        self.metric, self.metrics = metric, set(_VALUES)
        self.notes = [] if self.apart else list(groups.cautions(list(self.groups.values())))
        self.notes[:0] = self._notes_on_moves(members)
        sources = [trained(database, records[x.id]) for x in self.rows]
        size = sum(x.artifacts[METRICS].size for x in sources if METRICS in x.artifacts)
        self._curves, self._drawn, self.curve_notes = {}, list[Group](), list[str]()
        if size > _LARGEST_PLOTTED:
            limit = _LARGEST_PLOTTED / 1e6
            self.curve_notes = [f"These runs have over {limit:g} MB of metrics. Choose fewer."]
            return
        for entry, source in zip(self.rows, sources, strict=True):
            try:
                found = metrics(database, source)
            except ConfigError as error:
                found = []
                self.curve_notes.append(str(error))
            self.metrics.update(*found)
            self._curves[entry] = curves.points(found, "env_steps", metric)
        if metric not in self.metrics:
            raise ConfigError(f"No run has a curve of {metric}. {suggest(metric, self.metrics)}")
        self._drawn = [
            dataclasses.replace(x, label=f"{k}: {x.label}") for k, x in self.groups.items()
        ]
        self.curve_notes += curves.choose(self._drawn, self._curves, metric)
        self.curve_notes += [
            f"{x.id} in {each.label} is not drawn: {reason}."
            for each in self._drawn
            for x, reason in each.left_out.items()
        ]

    def _notes_on_moves(self, members: Mapping[str, Sequence[str]]) -> Iterator[str]:
        present = {x.entry.id: x.group for x in self.rows.values()}
        moved = {x for group, ids in members.items() for x in ids if present[x] != group}
        for letter, each in self.groups.items():
            if ids := [x.id for x in each.entries if x.id in moved]:
                yield (
                    f"{letter} has runs that were once in a group that this link names: "
                    f"{', '.join(ids)}. A run changes its group when it is resumed with other "
                    "settings and published again."
                )

    @property
    def has_curves(self) -> bool:
        return any(curves.overlap([self._curves[x] for x in each.counted]) for each in self._drawn)

    def settings(self) -> dict[str, dict[str, list[str]]]:
        """For each setting, the letters of the groups that have each value."""
        found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        own = {
            letter: {key: groups.value(first, key) for key in first.settings}
            | ({"seed": first.seed} if self.apart else {})
            for letter, first in ((k, x.entries[0]) for k, x in self.groups.items())
        }
        for key in sorted({key for each in own.values() for key in each}):
            for letter, each in own.items():
                found[key][each.get(key) or "null"].append(letter)
        return found

    def panels(self) -> list[Panel]:
        value = _VALUES.get(self.metric, self.metric)
        found = [
            Panel(task, curves.series(own, self._curves), value, curves.AXES["env_steps"])
            for task, own in groups.bundle(self._drawn, "task").items()
        ]
        return [x for x in found if x.series]


def trained(database: Database, run: Record) -> Record:
    """The run whose curve is shown for `run`: the run that it evaluated, or else itself."""
    used = run.input("evaluated")
    return (used and database.get(used.id)) or run


def metrics(database: Database, run: Record) -> list[Row]:
    """The rows of a run's metrics, without a last line that a killed run left unfinished."""
    if METRICS in run.artifacts and run.artifacts[METRICS].size > _LARGEST_PLOTTED:
        raise ConfigError(f"{run.id} has over {_LARGEST_PLOTTED / 1e6:g} MB of metrics to draw.")
    lines = database.content(run, METRICS, _LARGEST_PLOTTED).rpartition(b"\n")[0]
    try:
        return msgspec.json.Decoder(dict).decode_lines(lines)
    except (ValueError, RecursionError):
        raise ConfigError(f"The {METRICS} of {run.id} is damaged, so it has no curve.") from None


def find(database: Database, id: str) -> Record:
    if not (record := database.get(id)):
        raise HTTPException(404, f"There is no run {id}.")
    return record


def members_of(database: Database, group: str, limit: int = _MOST_RUNS + 1) -> list[str]:
    """The ids of a group's runs, with those that have left it, so that a link loses no run."""
    if not (members := database.past_and_present_members(group, limit)):
        raise HTTPException(404, f"There is no group of seeds {group}.")
    return members


def _records(database: Database, ids: Sequence[str]) -> dict[str, Record]:
    if not 0 < len(set(ids)) <= _MOST_RUNS:
        raise ConfigError(f"Tick from 1 to {_MOST_RUNS} runs in the list, and then press Compare.")
    found = {x.id: x for x in (find(database, id) for id in dict.fromkeys(ids))}
    if len({x.env for x in found.values()}) > _MOST_ENVS:
        raise ConfigError(f"A comparison may have {_MOST_ENVS} envs. Choose fewer runs.")
    return found


def _groups(entries: Sequence[Entry], apart: bool) -> dict[str, Group]:
    found = groups.group(entries)
    if apart:
        found = [
            Group(each.label + f" seed={x.seed}" * bool(x.seed), each.task, [x])
            for each in found
            for x in each.entries
        ]
        for each in found:
            each.count()
    return {chr(ord("A") + i % 26) * (i // 26 + 1): x for i, x in enumerate(found)}

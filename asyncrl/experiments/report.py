"""A comparison's scores as ranked rows, and its CSV files."""

import csv
import importlib.util
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from asyncrl.experiments.compare import ACROSS, Comparison
from asyncrl.runs.curves import Series
from asyncrl.runs.entries import Entry
from asyncrl.runs.figures import Panel
from asyncrl.runs.groups import Group, bundle
from asyncrl.runs.intervals import Estimate, estimate, iqm


class Statistics(NamedTuple):
    """The plain statistics of a row's scores. Each task counts equally in the mean."""

    runs: int
    mean: float | None
    std: float | None
    min: float | None
    max: float | None
    failed: int


@dataclass
class Row:
    """The last scores of one method, either on one task or normalised on all tasks."""

    groups: Sequence[Group]
    series: Series

    @property
    def counted(self) -> list[Entry]:
        return [x for each in self.groups for x in each.counted]

    def statistics(self) -> Statistics:
        tasks = self.series.tasks
        values = [float(x) for task in tasks for x in task]
        return Statistics(
            runs=len(values),
            mean=fmean(map(fmean, tasks)) if values else None,
            std=stdev(values) if len(values) > 1 else None,
            min=min(values, default=None),
            max=max(values, default=None),
            failed=sum([*x.left_out.values()].count("failed") for x in self.groups),
        )


def has_intervals() -> bool:
    """Confidence intervals need scipy. The rest of a table does not."""
    return bool(importlib.util.find_spec("scipy"))


def rank(comparison: Comparison, lowest: bool) -> dict[str, list[Row]]:
    """A table for each task and then one across tasks, each ordered by interquartile mean."""
    tables = {
        task: [_row([x], [x.scores]) for x in own]
        for task, own in bundle(comparison.groups, "task").items()
    }
    for own in comparison.methods().values():
        scores = [comparison.normalised(x.task, x.scores) for x in own]
        tables.setdefault(ACROSS, []).append(_row(own, scores))
    sign = 1 if lowest else -1
    return {
        task: sorted(rows, key=lambda x: (not x.counted, sign * (x.series.estimate.iqm or 0)))
        for task, rows in tables.items()
    }


def panels(comparison: Comparison, tables: dict[str, list[Row]]) -> list[Panel]:
    return [
        Panel(task, [x.series for x in tables[task] if x.counted], comparison.axis(task))
        for task in sorted(tables, key=lambda x: x != ACROSS)
    ]


def write_scores(comparison: Comparison, tables: dict[str, list[Row]], path: Path) -> None:
    keys = dict.fromkeys(key for each in comparison.groups for key in each.settings)
    lines = []
    for task, row in ((task, row) for task, rows in tables.items() for row in rows):
        own = [x.settings for x in row.groups]
        shared = [
            own[0].get(k) if all(x.get(k) == own[0].get(k) for x in own) else None for k in keys
        ]
        left_out = (f"{x.place} ({why})" for each in row.groups for x, why in each.left_out.items())
        steps = [x.steps for x in row.counted if x.steps is not None]
        columns = {
            "metric": comparison.options.metric,
            **row.statistics()._asdict(),
            "names": "; ".join(dict.fromkeys(x.name for x in row.counted)),
            "left_out": "; ".join(left_out),
            "group": row.series.label,
            "task": task,
            **row.series.estimate._asdict(),
            "scored_in": comparison.basis(row.counted),
            "min_steps": min(steps, default=None),
            "max_steps": max(steps, default=None),
        }
        lines.append([*shared, *columns.values()])
    _write(path, [[*keys, *columns], *lines])


def write_curves(comparison: Comparison, drawn: Sequence[Panel], path: Path) -> None:
    lines: list[Sequence[object]] = []
    for panel, each in ((x, y) for x in drawn for y in x.series):
        runs = sum(x.shape[-1] for x in each.tasks)
        start = [each.label, panel.title, comparison.options.metric, runs, panel.x]
        values = ([None] * len(each.x) if x is None else x for x in each.estimate)
        lines += [[*start, *point] for point in zip(each.x, *values, strict=True)]
    _write(path, [["group", "task", "metric", "runs", "x_unit", "x", *Estimate._fields], *lines])


def _row(groups: Sequence[Group], scores: Sequence[np.ndarray]) -> Row:
    found = Estimate()
    if scores[0].size:
        found = estimate(scores) if has_intervals() else Estimate(iqm(*scores))
    return Row(groups, Series(groups[0].label, None, found, scores))


def _write(path: Path, lines: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(_cell, line) for line in lines)


def _cell(value: object) -> object:
    """Escape text that starts like a formula, because a spreadsheet would run it."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if risky else value

"""Runs side by side: grouped by their settings apart from the seed, and ranked."""

import csv
import hashlib
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError, suggest
from asyncrl.runs import Run, index, jobs, modules
from asyncrl.runs.files import flatten

_NOT_SETTINGS = ("run.", "slurm.", "checkpoint.")


@dataclass
class Group:
    settings: dict[str, Any]
    """Only those in which the groups differ."""
    finished: list[Run] = field(default_factory=list)
    others: dict[Run, str] = field(default_factory=dict)
    """With their status. They count in no figure."""
    values: list[float] = field(default_factory=list)

    @property
    def label(self) -> str:
        words = [f"{key}={x}" for key, x in self.settings.items()]
        return " ".join(words) or [*self.finished, *self.others][0].summary["name"]

    def figures(self) -> dict[str, Any]:
        return {
            "runs": len(self.values),
            "mean": statistics.fmean(self.values) if self.values else None,
            "std": statistics.stdev(self.values) if len(self.values) > 1 else None,
            "min": min(self.values, default=None),
            "max": max(self.values, default=None),
            "failed": list(self.others.values()).count("failed"),
        }


def gather(places: Sequence[str]) -> list[Run]:
    """Each is a run, or a folder of runs such as a sweep."""
    return list({run.dir: run for place in places for run in jobs.runs_in(place)}.values())


def group(runs: Sequence[Run]) -> list[Group]:
    configs = [_settings(run) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config)
    varied = [key for key in keys if len({repr(config.get(key)) for config in configs}) > 1]
    groups: dict[str, Group] = {}
    for run, config in zip(runs, configs, strict=True):
        own = {key: config[key] for key in varied if key in config}
        found = groups.setdefault(repr(own), Group(own))
        if (status := run.summary["status"]) == "finished":
            found.finished.append(run)
        else:
            found.others[run] = status
    return list(groups.values())


def rank(runs: Sequence[Run], metric: str, lowest: bool = False) -> list[Group]:
    """By the mean over seeds of each run's last value."""
    groups, known = group(runs), set[str]()
    for each in groups:
        for run in list(each.finished):
            known |= (figures := last_values(run)).keys()
            if metric in figures:
                each.values.append(figures[metric])
            else:
                each.finished.remove(run)
                each.others[run] = f"no {metric}"
    if known and metric not in known:
        raise ConfigError(f"No run has the metric {metric}. {suggest(metric, known)}")
    sign = 1 if lowest else -1
    return sorted(groups, key=lambda x: (not x.values, sign * statistics.fmean(x.values or [0])))


def last_values(run: Run) -> dict[str, float]:
    rows = [*run.metrics, run.summary | {"format": None}]
    last = {key: x for row in rows for key, x in row.items()}
    return {key: x for key, x in last.items() if isinstance(x, int | float)}


def write_csv(groups: Sequence[Group], metric: str, path: Path) -> None:
    keys = list(dict.fromkeys(key for each in groups for key in each.settings))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, [*keys, "metric", *groups[0].figures(), "names", "left_out"]))
        for each in groups:
            names = dict.fromkeys(run.summary["name"] for run in each.finished)
            left_out = (f"{run.dir} ({status})" for run, status in each.others.items())
            row = [*map(each.settings.get, keys), metric, *each.figures().values()]
            writer.writerow(map(_cell, [*row, "; ".join(names), "; ".join(left_out)]))


def _settings(run: Run) -> dict[str, Any]:
    """With a hash of the user's code. An evaluation also has those of its policy's training."""
    config, code = flatten(run.config), sorted((run.dir / modules.FOLDER).rglob("*.py"))
    if code:
        config["code"] = hashlib.sha256(b"".join(map(Path.read_bytes, code))).hexdigest()[:8]
    if used := run.head.input("evaluated"):
        if not (trained := index.find(used.id, run.dir)):
            config["evaluated"] = used.id
        elif Run(trained).head.is_external:
            config = flatten(Run(trained).config) | config
        if used.file:
            config["evaluated_steps"] = run.summary.get("env_steps")
    return {
        key: x
        for key, x in config.items()
        if key.split(".")[-1] != "seed" and not key.startswith(_NOT_SETTINGS)
    }


def _cell(value: object) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
    return f"'{value}" if risky else value

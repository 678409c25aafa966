"""Run folders side by side: their seeds grouped, on each task and across tasks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from asyncrl.errors import ConfigError, suggest
from asyncrl.experiments import reference
from asyncrl.experiments.reference import Scale
from asyncrl.runs import Run, artifacts, curves, entries, groups, index, jobs, modules
from asyncrl.runs.curves import Series
from asyncrl.runs.entries import Entry, LoadedRun
from asyncrl.runs.figures import Panel
from asyncrl.runs.groups import Group

ACROSS = "all tasks"

_RETURNS = "return_mean", "eval/return_mean"


@dataclass
class Options:
    metric: str = "return_mean"
    x: str = "env_steps"
    by: Sequence[str] = ()
    """The settings that tell groups apart."""
    tasks: Sequence[str] = ()
    """The settings that tell tasks apart, beside the env's name."""
    reference: Path | None = None
    rename: Sequence[tuple[str, str]] = ()
    """Pairs of an old name and a new one."""


def gather(places: Sequence[str]) -> list[Run]:
    """Find the runs in each place, which is a run or a folder of runs such as a sweep."""
    return list({run.dir: run for place in places for run in jobs.runs_in(place)}.values())


def group(runs: Sequence[Run]) -> list[Group]:
    return groups.group([_entry(run) for run in runs])


def last_values(run: Run) -> dict[str, float]:
    rows = [*run.metrics, run.summary | {"format": None}]
    last = {key: x for row in rows for key, x in row.items()}
    return {key: x for key, x in last.items() if curves.is_number(x)}


class Comparison:
    """Compares the runs' last values of a metric or, with `of_curves`, their whole curves."""

    def __init__(self, runs: Sequence[Run], options: Options, of_curves: bool = False) -> None:
        self.options, metric = options, options.metric
        given = reference.read(options.reference) if options.reference else None
        self._curves = _read(runs, options, of_curves)
        groups.check_keys(found := list(self._curves), options.tasks, "--tasks")
        for x in found:
            x.task = f"{x.task} {groups.words(x, options.tasks)}".strip()
        self.groups = groups.group(found, options.by, metric)
        self.scales = self._scales(given)
        """The scale of each task. There are none if no score is taken across tasks."""
        self.value = self._rename()
        """The metric's name on an axis."""
        self.notes = list(curves.choose(self.groups, self._curves, metric)) if of_curves else []
        self.notes += [*groups.cautions(self.groups), *self._notes_on_tasks()]
        self.panels = list(self._panels()) if of_curves else []
        """When curves are compared, a panel across tasks and then a panel for each task."""

    def basis(self, counted: Sequence[Entry]) -> str:
        """Say where the scores of these runs come from: training, evaluation or both."""
        sources = [[x for x in counted if x.source == y] for y in ("training", "evaluation")]
        return "; ".join(self._basis(own) for own in sources if own)

    def _basis(self, counted: Sequence[Entry]) -> str:
        if self.options.metric == "return_mean":
            return entries.basis(*counted)
        if self.options.metric.startswith(("eval/", "best_eval_")):
            episodes = entries.span(x.settings.get("eval.episodes") for x in counted)
            return f"evaluation, {episodes} episodes" if episodes else "evaluation"
        return counted[0].source

    def methods(self) -> dict[str, list[Group]]:
        """The groups of each label that has runs on every task, if those can be normalised."""
        if not self.scales or any(low >= high for low, high in self.scales.values()):
            return {}
        found = groups.bundle((x for x in self.groups if x.counted), "label")
        return {label: own for label, own in found.items() if len(own) == len(self.scales)}

    def normalised(self, task: str, values: np.ndarray) -> np.ndarray:
        low, high = self.scales[task]
        return (values - low) / (high - low)

    def axis(self, task: str) -> str:
        own = [x for each in self.groups if task in (each.task, ACROSS) for x in each.counted]
        name = f"normalised {self.value}" if task == ACROSS else self.value
        sources = {self.basis([x]).partition(",")[0] for x in own}
        is_return = self.value == "return" and len(sources) == 1
        return name.replace("return", f"{sources.pop()} return") if is_return else name

    def _panels(self) -> Iterator[Panel]:
        x = curves.AXES[self.options.x]
        if methods := self.methods():
            ends = {
                task: max(self._curves[run][0, -1] for each in own for run in each.counted)
                for task, own in groups.bundle(chain(*methods.values()), "task").items()
            }
            even = groups.are_even(list(ends.values()))
            units = dict.fromkeys(ends, 1.0) if even else ends
            across = [self._across(label, own, units) for label, own in methods.items()]
            self.notes += [
                f"{each.label} has no curve across tasks: its runs have values at no common point."
                for each in across
                if not each.x.size
            ]
            drawn = [each for each in across if each.x.size]
            yield Panel(
                ACROSS, drawn, self.axis(ACROSS), x if even else f"share of each task's {x}"
            )
        for task, own in groups.bundle(self.groups, "task").items():
            yield Panel(task, curves.series(own, self._curves), self.axis(task), x)

    def _across(self, label: str, own: list[Group], units: Mapping[str, float]) -> Series:
        def scaled(task: str, curve: np.ndarray) -> np.ndarray:
            return np.stack([curve[0] / (units[task] or 1), self.normalised(task, curve[1])])

        return curves.band(
            label, [[scaled(x.task, self._curves[y]) for y in x.counted] for x in own]
        )

    def _scales(self, given: dict[str, Scale] | None) -> dict[str, Scale]:
        tasks = groups.bundle(self.groups, "task")
        if given is not None:
            for task in sorted(tasks.keys() - given.keys()):
                raise ConfigError(
                    f"{self.options.reference} has no line for the task {task}. Add one. "
                    f"It has: {', '.join(map(repr, list(given)[:20])) or 'none'}."
                )
            return {task: given[task] for task in tasks}
        scales = {}
        for task, own in tasks.items() if len(tasks) > 1 else ():
            seen = [x for each in own for run in each.counted for x in self._curves[run][1]]
            seen += [x for each in own for x in each.scores]
            scales[task] = Scale(min(seen, default=0), max(seen, default=0))
        return scales

    def _rename(self) -> str:
        metric, names = self.options.metric, dict(self.options.rename)
        labels, tasks = ({*groups.bundle(self.groups, x)} for x in ("label", "task"))
        for old in names.keys() - (known := {metric, *labels, *tasks}):
            raise ConfigError(
                f"--rename {old} names no group, task or metric. {suggest(old, known)}"
            )
        for old_names in (labels, {ACROSS, *tasks}):
            if len({names.get(x, x) for x in old_names}) < len(old_names):
                raise ConfigError("--rename would give two groups or tasks one name. Change one.")
        for each in self.groups:
            each.label, each.task = (names.get(x, x) for x in (each.label, each.task))
        self.scales = {names.get(task, task): x for task, x in self.scales.items()}
        return names.get(metric, "return" if metric in _RETURNS else metric)

    def _notes_on_tasks(self) -> Iterator[str]:
        for label, own in groups.bundle(self.groups, "label").items():
            if missing := sorted(self.scales.keys() - {x.task for x in own if x.counted}):
                yield f"{label} has no score across tasks: it has none on {', '.join(missing)}."
        if self.options.reference or not self.scales:
            return
        if flat := [task for task, (low, high) in self.scales.items() if low >= high]:
            yield (
                f"There is no score across tasks, because the runs on {', '.join(flat)} give no "
                "range to normalise by. Give one with --reference."
            )
        elif self.methods():
            ranges = (
                f"{task} {low:.5g} to {high:.5g}" for task, (low, high) in self.scales.items()
            )
            yield (
                f"Scores are normalised by the range that these runs reached: {', '.join(ranges)}. "
                "Other runs would change it. To fix it, give --reference."
            )


def _read(runs: Sequence[Run], options: Options, of_curves: bool) -> dict[Entry, np.ndarray]:
    """Read each run's curve, and give the run's entry the metric's last value as its score."""
    found, known, metric = {}, set[str](), options.metric
    for run in runs:
        entry, rows, last = _entry(run), run.metrics, last_values(run)
        known.update(*rows, () if of_curves else last)
        entry.score = last.get(metric)
        found[entry] = curves.points(rows, options.x, metric)
    if metric not in known and (known or of_curves):
        what = "a curve of" if of_curves else "the metric"
        raise ConfigError(f"No run has {what} {metric}. {suggest(metric, known)}")
    return found


def _entry(run: Run) -> Entry:
    own, trained = _described(run), None
    if (used := own.head.input("evaluated")) and (folder := index.find(used.id, run.dir)):
        trained = _described(Run(folder))
    code = {
        path: artifacts.describe(run.dir / path).sha256
        for path in own.files
        if path.startswith(f"{modules.FOLDER}/")
    }
    place = run.dir.relative_to(Path.cwd()) if run.dir.is_relative_to(Path.cwd()) else run.dir
    return entries.make(own, trained, code, str(place))


def _described(run: Run) -> LoadedRun:
    lengths = run.summary.get("lengths", ()) if run.head.input("evaluated") else ()
    return LoadedRun(run.head, run.config, list(artifacts.paths(run.dir)), lengths)

"""`asyncrl tune`: search with Optuna, stop poor trials early, and check the best on new seeds."""

import itertools
import shlex
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from asyncrl.config.overrides import Override, as_typed
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.experiments.board import Board, Watcher
from asyncrl.experiments.journal import Entry
from asyncrl.experiments.scheduler import Scheduler, scheduling
from asyncrl.experiments.search import Search
from asyncrl.experiments.study import Study
from asyncrl.experiments.trial import Trial
from asyncrl.extras import check_installed
from asyncrl.runs import Run
from asyncrl.runs.files import replacing
from asyncrl.runs.metrics import MetricsFile

BEST = "best.yaml"

_MILESTONES = 0.25, 0.5, 0.75
"""The parts of its budget after which a trial may be pruned."""
_COSTS = "env_steps", "seconds", "updates", "episodes"
"""Metrics that say nothing until the trial has ended."""


@dataclass
class TuneOptions:
    trials: int
    seeds: int
    top: int
    """How many of the best trials are run again."""
    prune: bool
    jobs: int | None


class _Curve:
    """Follows one trial's metric."""

    def __init__(self, folder: Path, search: Search) -> None:
        self._path, self._search = folder / "metrics.jsonl", search
        self._passed, self._size, self.done = 0, 0, 0.0
        self.score: float | None = None

    def read(self) -> Iterator[tuple[int, float]]:
        """The score at each milestone that has been passed since the last call."""
        size, before = self._path.stat().st_size if self._path.exists() else 0, self._size
        self._size, stop = size, self._search.plan.config.stop
        limits = {k: x for k, x in {"env_steps": stop.steps, "seconds": stop.seconds}.items() if x}
        # From the top, because a trial that goes back to a checkpoint rewrites the file.
        for row in MetricsFile(self._path.parent).read_new() if size != before else ():
            self.score = row.get(self._search.metric, self.score)
            self.done = max(row[key] / limit for key, limit in limits.items())
            while self._passed < sum(self.done >= share for share in _MILESTONES):
                self._passed += 1
                if self.score is not None:
                    yield self._passed, self.score


def tune(search: Search, options: TuneOptions, watcher: Watcher) -> None:
    check_installed("optuna", "asyncrl tune")
    stop = search.plan.config.stop
    if not (stop.steps or stop.seconds):
        raise ConfigError("A poor trial would never reach stop.score. Also set stop.steps.")
    if search.is_dry_run():
        return
    most = max(options.trials, options.seeds * options.top)
    with search.opening(watcher) as board:
        with scheduling(board, [search.plan], watcher, options.jobs, most) as scheduler:
            tuner = _Tuner(search, options, scheduler)
            tuner.explore()
            best, scores = tuner.confirm()
        path = _write_best(search, board, best, scores)
    if (first := board.journal.trials[0]) is not best and first.score is not None:
        watcher.say(f"The starting settings, in trial 0, had {first.score:,.5g}.")
    watcher.say(f"Trial {best.dir} is the best. {_verdict(search, best, scores)}")
    changes = [as_typed(Override(*pair)) for pair in best.settings.items()]
    watcher.say(f"  {' '.join(changes) or 'It has the starting settings.'}")
    watcher.say(f"To train with them: asyncrl train --config-name {shlex.quote(str(path))}")


class _Tuner:
    """Trial 0 has the starting settings. The re-runs are in `seeds/`."""

    def __init__(self, search: Search, options: TuneOptions, scheduler: Scheduler) -> None:
        self._search, self._options, self._scheduler = search, options, scheduler
        self._board, self._entries = scheduler.board, scheduler.board.journal.trials
        self._trials = [entry for entry in self._entries if entry.dir.isdigit()]
        self._study = Study(search.space, search.plan.config.seed, len(self._trials))
        self._curves: dict[str, _Curve] = {}

    def explore(self) -> None:
        unfinished = []
        for entry in self._trials:
            self._study.add(entry.dir, entry.settings)
            entry.error = None  # As in a sweep, a trial that failed is tried again.
            if entry.verdict or self._has_finished(entry):
                self._end(entry)
            else:
                unfinished.append(entry)
        self._scheduler.run(self._due(unfinished), self._end, self._follow_running)

    def confirm(self) -> tuple[Entry, list[float]]:
        """The trial with the best mean over the new seeds, and its scores on them."""
        sign, seed = self._search.sign, self._search.plan.config.seed
        scored = [x for x in self._trials if not (x.error or x.verdict)]
        if not scored:
            raise PartFailed(f"No trial in {self._board.root} finished with a score.")
        finalists = sorted(scored, key=self._merit, reverse=True)[: self._options.top]
        seeds = range(seed + 1, seed + 1 + self._options.seeds)
        reruns = {x.dir: [self._rerun(x, seed) for seed in seeds] for x in finalists}
        entries = [entry for each in reruns.values() for entry in each]
        due = [entry for entry in entries if not self._has_finished(entry)]
        for entry in due:
            entry.error = None
        trials = ((entry, self._search.trial(self._board, entry)) for entry in due)
        self._scheduler.run(trials, on_tick=self._follow_running)
        for entry in entries:
            self._follow(entry)
        self._scheduler.save()
        scores = {
            name: [x.score for x in each if x.score is not None and not x.error]
            for name, each in reruns.items()
        }
        if not (confirmed := [x for x in finalists if scores[x.dir]]):
            if seeds:
                raise PartFailed(
                    f"The best settings failed on every new seed. See {self._board.root}."
                )
            return finalists[0], []
        best = max(
            confirmed, key=lambda x: (len(scores[x.dir]), sign * statistics.fmean(scores[x.dir]))
        )
        return best, scores[best.dir]

    def _merit(self, entry: Entry) -> tuple[float, ...]:
        """Where several reach the most that a task pays, the one that learned soonest is best."""
        rows, metric = Run(self._board.folder(entry)).metrics, self._search.metric
        points = [(x["env_steps"], x[metric]) for x in rows if x.get(metric) is not None]
        steps, values = np.array(points).T
        mean = np.average(values, weights=np.diff(steps, prepend=0))
        return self._search.sign * values[-1], self._search.sign * mean

    def _due(self, unfinished: list[Entry]) -> Iterator[tuple[Entry, Trial]]:
        for entry in itertools.chain(unfinished, self._new_trials()):
            try:
                trial = self._search.trial(self._board, entry)
            except ConfigError as error:  # Values that are fine alone may not go together.
                entry.error = str(error)
                self._end(entry)
            else:
                yield entry, trial

    def _new_trials(self) -> Iterator[Entry]:
        while (number := len(self._trials)) < self._options.trials:
            entry = Entry(str(number), steps=self._search.plan.config.stop.steps)
            if number:
                entry.settings = self._study.ask(entry.dir)
            else:
                self._study.add(entry.dir, {})
            self._trials.append(entry)
            self._entries.append(entry)
            yield entry

    def _rerun(self, trial: Entry, seed: int) -> Entry:
        name = f"seeds/{trial.dir}-{seed}"
        if not (entry := next((x for x in self._entries if x.dir == name), None)):
            self._entries.append(entry := Entry(name, trial.settings | {"seed": seed}, trial.steps))
        return entry

    def _has_finished(self, entry: Entry) -> bool:
        return self._board.summary(entry).get("status") == "finished"

    def _follow(self, entry: Entry) -> bool:
        """Take in the trial's latest metrics. True if it has fallen behind the others."""
        curve = self._curves.setdefault(entry.dir, _Curve(self._board.folder(entry), self._search))
        poor = False
        for milestone, score in curve.read():
            if entry.dir.isdigit():
                poor = self._study.report(entry.dir, milestone, self._search.sign * score)
        entry.score = curve.score
        return poor and curve.done < 1

    def _follow_running(self) -> None:
        may_prune = self._options.prune and self._search.metric not in _COSTS
        for entry in self._scheduler.running.values():
            if self._follow(entry) and may_prune and not entry.verdict:
                self._scheduler.prune(entry)

    def _end(self, entry: Entry) -> None:
        self._follow(entry)
        if self._has_finished(entry):
            entry.verdict = None  # It may have finished before it could be stopped.
            self._search.check_metric(self._board.folder(entry))
            if entry.score is None:
                entry.error = f"It has no {self._search.metric}. If no episode ended, train longer."
        score = None if entry.error or entry.score is None else self._search.sign * entry.score
        self._study.tell(entry.dir, score, pruned=bool(entry.verdict))


def _write_best(search: Search, board: Board, best: Entry, scores: list[float]) -> Path:
    with replacing(path := board.root / BEST) as file:
        file.write(
            f"# Trial {best.dir} of asyncrl tune. {_verdict(search, best, scores)}\n".encode()
        )
        values = search.values(best.settings)
        yaml.safe_dump(values, file, sort_keys=False, encoding="utf-8", allow_unicode=True)
    return path


def _verdict(search: Search, best: Entry, scores: list[float]) -> str:
    text = f"Its {search.metric} was {best.score:,.5g} in the search"
    if not scores:
        return f"{text}."
    each = ", ".join(f"{score:,.5g}" for score in scores)
    return f"{text}, and {statistics.fmean(scores):,.5g} on new seeds ({each})."

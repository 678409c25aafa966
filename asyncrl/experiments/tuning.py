"""`asyncrl tune`: search with Optuna, stop poor trials early, and check the best on new seeds."""

import itertools
import shlex
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import yaml

from asyncrl.config.overrides import Override, as_typed
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.experiments.executor import Executor
from asyncrl.experiments.journal import Entry
from asyncrl.experiments.search import Search
from asyncrl.experiments.sweep_folder import Watcher
from asyncrl.experiments.trial import Trial, last_score
from asyncrl.extras import check_installed
from asyncrl.runs import Run
from asyncrl.runs.files import replacing
from asyncrl.runs.metrics import MetricsFile

_MILESTONES = 0.25, 0.5, 0.75
"""The fractions of its budget after which a trial may be pruned."""
_COSTS = "env_steps", "seconds", "updates", "episodes"
"""These metrics say nothing until a trial has ended, so they prune no trial."""


@dataclass
class TuneOptions:
    trials: int
    seeds: int
    top: int
    """How many of the best trials are run again."""
    prune: bool
    jobs: int | None


class _Finalist(NamedTuple):
    """One of the best trials, and the scores of its settings on new seeds."""

    entry: Entry
    scores: list[float]


def tune(search: Search, options: TuneOptions, watcher: Watcher) -> None:
    check_installed("optuna", "asyncrl tune")
    stop = search.plan.config.stop
    if not (stop.steps or stop.seconds):
        raise ConfigError("A poor trial would never reach stop.score. Also set stop.steps.")
    if search.is_dry_run():
        return
    most = max(options.trials, options.seeds * options.top)
    with search.open(watcher, jobs=options.jobs, most=most, fixed={}) as executor:
        tuner = _Tuner(search, options, executor)
        tuner.explore()
        best, scores = tuner.confirm()
        result = f"Its {search.metric} was {best.score:,.5g} in the search"
        if scores:
            each = ", ".join(f"{score:,.5g}" for score in scores)
            result += f", and {statistics.fmean(scores):,.5g} on new seeds ({each})"
        with replacing(path := executor.sweep.root / "best.yaml") as file:
            file.write(f"# Trial {best.dir} of asyncrl tune. {result}.\n".encode())
            values = search.values(best.settings)
            yaml.safe_dump(values, file, sort_keys=False, encoding="utf-8", allow_unicode=True)
    if (first := executor.sweep.journal.trials[0]) is not best and first.score is not None:
        watcher.say(f"The starting settings, in trial 0, had {first.score:,.5g}.")
    watcher.say(f"Trial {best.dir} is the best. {result}.")
    changes = [as_typed(Override(*pair)) for pair in best.settings.items()]
    watcher.say(f"  {' '.join(changes) or 'It has the starting settings.'}")
    watcher.say(f"To train with them: asyncrl train --config-name {shlex.quote(str(path))}")


class _Tuner:
    """Trial 0 has the starting settings. The runs on new seeds are in `seeds/`."""

    def __init__(self, search: Search, options: TuneOptions, executor: Executor) -> None:
        from asyncrl.experiments.study import Study  # It imports Optuna, which is optional.

        self._search, self._options, self._executor = search, options, executor
        self._sweep, self._entries = executor.sweep, executor.sweep.journal.trials
        self._trials = [entry for entry in self._entries if entry.dir.isdigit()]
        self._study = Study(search.space, search.plan.config.seed, len(self._trials))
        self._bytes_read: Counter[str] = Counter()
        self._milestones_passed: Counter[str] = Counter()

    def explore(self) -> None:
        """Go on with the earlier trials, and then draw new trials until there are enough."""
        for entry in self._trials:
            self._study.add(entry.dir, entry.settings)
        # The pruner hears of the trials that have ended before it judges any other.
        earlier = sorted(self._trials, key=lambda x: not (x.verdict or self._has_finished(x)))
        entries = itertools.chain(earlier, self._new_trials())
        self._executor.run(entries, self._trial, self._end, self._follow_running)

    def confirm(self) -> _Finalist:
        """Run the best trials on new seeds, and return the one with the best mean score."""
        sign, seed = self._search.sign, self._search.plan.config.seed
        scored = [x for x in self._trials if not (x.error or x.verdict)]
        if not scored:
            raise PartFailed(f"No trial in {self._sweep.root} finished with a score.")
        best = sorted(scored, key=self._merit, reverse=True)[: self._options.top]
        if not (seeds := range(seed + 1, seed + 1 + self._options.seeds)):
            return _Finalist(best[0], [])
        reruns = [[self._rerun(entry, seed) for seed in seeds] for entry in best]
        entries = itertools.chain(*reruns)
        self._executor.run(entries, self._trial, self._follow, self._follow_running)
        finalists = [
            _Finalist(entry, [x.score for x in own if x.score is not None and not x.error])
            for entry, own in zip(best, reruns, strict=True)
        ]
        if not (confirmed := [x for x in finalists if x.scores]):
            raise PartFailed(f"The best settings failed on every new seed. See {self._sweep.root}.")
        return max(confirmed, key=lambda x: (len(x.scores), sign * statistics.fmean(x.scores)))

    def _trial(self, entry: Entry) -> Trial:
        return Trial(self._sweep.folder(entry), self._search.values(entry.settings))

    def _merit(self, entry: Entry) -> tuple[float, ...]:
        """The last score, and then the mean score, so that a tie goes to the faster learner."""
        rows, metric = Run(self._sweep.folder(entry)).metrics, self._search.metric
        points = [(x["env_steps"], x[metric]) for x in rows if x.get(metric) is not None]
        steps, values = np.array(points).T
        mean = np.average(values, weights=np.diff(steps, prepend=0))
        return self._search.sign * values[-1], self._search.sign * mean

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
        return self._sweep.summary(entry).status == "finished"

    def _follow(self, entry: Entry) -> bool:
        """Read the trial's latest score, and return whether it has fallen behind the others."""
        path, passed = self._sweep.folder(entry) / "metrics.jsonl", self._milestones_passed
        if not path.exists() or (size := path.stat().st_size) == self._bytes_read[entry.dir]:
            return False
        self._bytes_read[entry.dir], stop = size, self._search.plan.config.stop
        limits = {k: x for k, x in {"env_steps": stop.steps, "seconds": stop.seconds}.items() if x}
        behind, done, entry.score = False, 0.0, None
        # Read from the top, because a trial that goes back to a checkpoint rewrites the file.
        for row in MetricsFile(path.parent).read_new():
            entry.score = row.get(self._search.metric, entry.score)
            done = max(row[key] / limit for key, limit in limits.items())
            while passed[entry.dir] < sum(done >= share for share in _MILESTONES):
                passed[entry.dir] += 1
                if entry.score is not None and entry.dir.isdigit():
                    score = self._search.sign * entry.score
                    behind = self._study.report(entry.dir, passed[entry.dir], score)
        return behind and done < 1

    def _follow_running(self) -> None:
        may_prune = self._options.prune and self._search.metric not in _COSTS
        for entry in self._executor.running.values():
            if self._follow(entry) and may_prune and not entry.verdict:
                self._executor.prune(entry)

    def _end(self, entry: Entry) -> None:
        self._follow(entry)
        if self._has_finished(entry):
            entry.verdict = None  # It may have finished before it could be stopped.
            entry.score = last_score(self._sweep.folder(entry), self._search.metric)
            if entry.score is None:
                entry.error = f"It has no {self._search.metric}. If no episode ended, train longer."
        score = None if entry.error or entry.score is None else self._search.sign * entry.score
        self._study.tell(entry.dir, score, pruned=bool(entry.verdict))

"""What tuning and populations share: starting settings, a space around them, and a score."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from asyncrl.cluster.submission import check_submission
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.config.overrides import Override, apply
from asyncrl.errors import ConfigError, suggest
from asyncrl.experiments import journal
from asyncrl.experiments.board import Board, Watcher
from asyncrl.experiments.earlier import ADVICE, EarlierTrials, changed_settings, settings_of
from asyncrl.experiments.journal import Entry, Kind
from asyncrl.experiments.space import default_words, parse_space
from asyncrl.experiments.sweep import new_root
from asyncrl.experiments.trial import Trial, complete, last_value, usual_metric
from asyncrl.runs import Run
from asyncrl.runs.files import absolute, flatten
from asyncrl.training.session import Session

_NOT_SEARCHED = "seed", "run", "stop", "launcher", "slurm"


def _check_searchable(key: str) -> None:
    if key == "env" or key.partition(".")[0] in _NOT_SEARCHED:
        raise ConfigError(f"{key} must be the same for every trial. Give it one value.")


class Search:
    """Making one checks everything and changes nothing."""

    def __init__(
        self,
        kind: Kind,
        composer: Composer,
        words: Sequence[str],
        *,
        held: Sequence[str] = (),
        metric: str | None = None,
        lowest: bool = False,
        keep_finished: bool = False,
    ) -> None:
        """The words that give several values are the space, and the rest are the settings."""
        self.kind, self._composer, self.sign = kind, composer, -1 if lowest else 1
        self._earlier = EarlierTrials(keep_finished)
        block = composer.block(overrides.first_values(words))
        block.refuse_job_keys(f"asyncrl {kind}")
        for plugin in block.plugins:
            raise ConfigError(
                f"asyncrl {kind} launches its own trials, and cannot use {plugin}. Remove it, and "
                "use --jobs or launcher=slurm."
            )
        if "sweep.subdir" in block.given:
            raise ConfigError(f"asyncrl {kind} numbers its trials. Remove hydra.sweep.subdir.")
        words = block.with_params(words)
        self.words = [word for word in words if overrides.sweep_of(word)]
        for key in map(overrides.key_of, self.words):
            _check_searchable(key)
        (self._changes,) = overrides.parse([word for word in words if word not in self.words])
        job = composer.compose_job(self._changes, 0)
        os.environ.update(job.environment)
        self.session = Session.new(job.values)
        self.plan, self.start = self.session.plan, complete(job.values)
        if self.words and held:
            raise ConfigError("--hold is for the default space. Leave the key out of your own.")
        self.words = self.words or default_words(composer, self.plan.algorithm, held)
        self.space = parse_space(self.words)
        self._check_space()
        self.metric = metric or usual_metric(self.plan)
        if self.metric.startswith("eval/") and not self.plan.config.eval.every:
            raise ConfigError(f"{self.metric} needs periodic evaluations. Set eval.every.")

    def _check_space(self) -> None:
        if not self.space:
            raise ConfigError("--hold leaves nothing to search. Hold fewer keys.")
        for key, values in self.space.items():
            _check_searchable(key)
            for value in values.examples():
                self.values({key: value})

    def values(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Every setting of the trial that has these."""
        changes = [*self._changes, *(Override(*pair) for pair in settings.items())]
        values = complete(self._composer.compose_job(changes, 0).values)
        return apply(values, [Override("run.dir", None)])

    def trial(self, board: Board, entry: Entry) -> Trial:
        return Trial(board.folder(entry), self.values(entry.settings))

    def first_settings(self) -> dict[str, Any]:
        """The starting value of each key of the space that has one."""
        known = flatten(self.start)
        return {key: known[key] for key in self.space if key in known}

    def score(self, folder: Path) -> float | None:
        return last_value(Run(folder).metrics, self.metric)

    def check_metric(self, folder: Path) -> None:
        """Which metrics there are is known only once a trial has finished."""
        if self.metric not in (known := {key for row in Run(folder).metrics for key in row}):
            raise ConfigError(
                f"{folder} has no metric {self.metric}. {suggest(self.metric, known)} To go on: "
                f"asyncrl resume {folder.parent} --metric NAME"
            )

    def is_dry_run(self) -> bool:
        """Has SLURM check the first trial's job, or prints its script."""
        self.plan.config.run.dir = None  # That is the folder of the whole search.
        return self.plan.config.launcher == "slurm" and not check_submission([self.session], None)

    @contextlib.contextmanager
    def opening(self, watcher: Watcher, **fixed: Any) -> Iterator[Board]:
        """`fixed` is what else may not change when the search goes on."""
        wanted = self.start["run"]["dir"]
        root = absolute(wanted) if wanted else new_root(self.session, self.kind)
        with journal.holding(root, self.kind) as kept:
            fixed |= settings_of(self.start) | {"the space": sorted(self.words)}
            self._check_earlier(board := Board(root, kept), fixed)
            kept.metric, kept.lowest = self.metric, self.sign < 0
            best = "highest" if self.sign > 0 else "lowest"
            watcher.say(f"Searching for the {best} {self.metric} of {self.plan.name}, in {root}:")
            watcher.say("\n".join(f"  {word}" for word in self.words))
            for key in (x.key for x in self._changes if x.key in self.space):
                watcher.say(f"{key} is searched too, so your value is only where that starts.")
            yield board

    def _check_earlier(self, board: Board, fixed: dict[str, Any]) -> None:
        """Refuse to go on with the trials of another search, and note what this one has fixed."""
        kept, fixed = board.journal, msgspec.to_builtins(fixed)
        for key, (old, new) in changed_settings(kept.fixed or fixed, fixed, self.plan).items():
            raise ConfigError(
                f"{board.root} was started with {key}={old}, and this has {new}. {ADVICE}"
            )
        reranked = kept.metric != self.metric or kept.lowest not in (None, self.sign < 0)
        if reranked and any(entry.verdict for entry in kept.trials):
            raise ConfigError(
                f"{board.root} has already stopped trials by --metric {kept.metric}"
                f"{' --lowest' if kept.lowest else ''}, so it cannot rank them otherwise. {ADVICE}"
            )
        for entry in kept.trials:
            if not entry.error and (board.folder(entry) / "config.yaml").exists():
                session = Session.new(self.values(entry.settings))
                # A population gives each member a seed, a name and a limit of its own.
                self._earlier.check(Run(board.folder(entry)), session, ignored=_NOT_SEARCHED)
        kept.fixed = fixed

"""What tuning and populations share: starting settings, a space around them, and a score."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from asyncrl.cluster.submission import check_submission
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.config.overrides import Override, apply
from asyncrl.errors import ConfigError
from asyncrl.experiments.earlier import ADVICE, EarlierTrials, changed_settings, settings_of
from asyncrl.experiments.executor import Executor
from asyncrl.experiments.journal import Kind
from asyncrl.experiments.space import default_words, parse_space
from asyncrl.experiments.sweep_folder import SweepFolder, Watcher, choose_root, open_sweep
from asyncrl.experiments.trial import complete, usual_metric
from asyncrl.runs import Run
from asyncrl.training.session import Session

_NOT_SEARCHED = "seed", "run", "stop", "launcher", "slurm"


def _check_searchable(key: str) -> None:
    if key == "env" or key.partition(".")[0] in _NOT_SEARCHED:
        raise ConfigError(f"{key} must be the same for every trial. Give it one value.")


class Search:
    """Creating a Search checks the whole command, and writes nothing."""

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

    def values(self, settings: Mapping[str, object]) -> dict[str, Any]:
        """All the settings of a trial, given its values for the keys of the space."""
        changes = [*self._changes, *(Override(*pair) for pair in settings.items())]
        values = complete(self._composer.compose_job(changes, 0).values)
        return apply(values, [Override("run.dir", None)])

    def is_dry_run(self) -> bool:
        """On SLURM, have the first trial's job checked. A dry run prints its script instead."""
        self.plan.config.run.dir = None  # `run.dir` is the folder of the whole search.
        return self.plan.config.launcher == "slurm" and not check_submission([self.session], None)

    @contextlib.contextmanager
    def open(
        self, watcher: Watcher, *, jobs: int | None, most: int, fixed: Mapping[str, object]
    ) -> Iterator[Executor]:
        """Hold the search's folder. `fixed` has the options that a resume may not change."""
        root = choose_root(self.plan, self.kind)
        with open_sweep(root, self.kind) as sweep:
            space = {"the space": sorted(self.words)}
            self._check_earlier(sweep, {**fixed, **settings_of(self.start), **space})
            sweep.journal.metric, sweep.journal.lowest = self.metric, self.sign < 0
            best = "highest" if self.sign > 0 else "lowest"
            watcher.say(f"Searching for the {best} {self.metric} of {self.plan.name}, in {root}:")
            watcher.say("\n".join(f"  {word}" for word in self.words))
            for key in (x.key for x in self._changes if x.key in self.space):
                watcher.say(f"{key} is searched too, so your value is only where that starts.")
            sweep.save()
            with Executor(sweep, [self.plan], watcher, jobs, most).open() as executor:
                yield executor

    def _check_earlier(self, sweep: SweepFolder, fixed: dict[str, object]) -> None:
        """Refuse to go on with the trials of another search, and note what this one has fixed."""
        kept, fixed = sweep.journal, msgspec.to_builtins(fixed)
        for key, old, new in changed_settings(kept.fixed or fixed, fixed, self.plan):
            raise ConfigError(
                f"{sweep.root} was started with {key}={old}, and this has {new}. {ADVICE}"
            )
        reranked = kept.metric != self.metric or kept.lowest not in (None, self.sign < 0)
        if reranked and any(entry.verdict for entry in kept.trials):
            raise ConfigError(
                f"{sweep.root} has already stopped trials by --metric {kept.metric}"
                f"{' --lowest' if kept.lowest else ''}, so it cannot rank them otherwise. {ADVICE}"
            )
        for entry in kept.trials:
            if not entry.error and (sweep.folder(entry) / "config.yaml").exists():
                session = Session.new(self.values(entry.settings))
                # A population gives each member a seed, a name and a limit of its own.
                self._earlier.check(Run(sweep.folder(entry)), session, ignored=_NOT_SEARCHED)
        kept.fixed = fixed

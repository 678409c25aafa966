"""`asyncrl.evaluate` and `asyncrl.rerun`, which the commands `eval` and `rerun` also use. Both take
a run of asyncrl's own or a run of a git repository's code."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

from asyncrl.cluster.start import start
from asyncrl.config.compose import replace_env
from asyncrl.config.overrides import Override, apply, changes_of, from_values
from asyncrl.config.trust import config_of, using
from asyncrl.errors import ConfigError
from asyncrl.policy.evaluation import Evaluation
from asyncrl.policy.recording import RAW, record_with
from asyncrl.registry.repos import external
from asyncrl.registry.verdict import compare_weights
from asyncrl.runs import Run, artifacts, index, modules, tracking
from asyncrl.runs.files import PathLike
from asyncrl.runs.record import Input, Record
from asyncrl.training.display import Display
from asyncrl.training.session import Session


@dataclass
class Rerun:
    """Repeats a training run, an evaluation or a recording, with `changes` to its settings."""

    run: Run
    changes: Sequence[Override]
    trust: bool
    quiet: bool
    mismatch: str | None = None
    """`do` sets this message if the two runs should have the same weights and do not."""

    def do(self, train: Callable[[Session], Run | None]) -> Any:
        """Return the new run, or None after SLURM's dry run. `train` starts a training run."""
        first, link = self.run.record, tracking.as_input(self.run.dir, "rerun")
        weights = []
        if self.run.head.is_external:
            external.check_run(self.run, self.trust)
            config = apply(self.run.config, [Override("run.dir", None), *self.changes])
            config = external.with_named(config, self.changes)
            archive = self.run.dir / external.SOURCE
            new: Run | None = external.start(config, archive, self.quiet, [link])
        elif used := first.input("evaluated"):
            new = Run(self._evaluate(first, used, link))
        else:
            for key in {"algo", "env"} & {change.key for change in self.changes}:
                raise ConfigError(f"A re-run keeps its {key}. Set one of its keys, or use train.")
            with using(self.run, self.trust, saved_code=True):
                config = apply(self._config(first), [Override("run.dir", None)])
                config = apply(config, replace_env(list(self.changes)))
                session = Session.new(config, root=self.run.dir / modules.FOLDER)
                session.inputs += [*self._lost_inputs(first, session.inputs), link]
                new = train(session)
            if new and new.summary["status"] != "running":
                keys = [change.key for change in self.changes]
                text, self.mismatch = compare_weights(self.run, new, session.plan, keys)
                weights.append(text)
        if new and not self.quiet and new.summary["status"] != "running":
            opening, *rest = differences(first, new.record)
            print(opening, *weights, *rest, sep="\n")
        return new

    def _evaluate(self, first: Record, used: Input, link: Input) -> Path:
        trained = Run(self._folder_of(used))
        if trained.head.is_external:
            changes = [*from_values(self.run.config), *self.changes]
            return external.evaluate(trained, changes, None, self.trust, [link])[1]
        if not (used.file or used.sha256):
            raise ConfigError(f"Run {first.id} evaluated a checkpoint that was in no run's folder.")
        with using(self.run, self.trust, saved_code=True):
            changes = [*self.changes, *(RAW if first.kind == "recording" else ())]
            checkpoint = str(self._file_of(used))
            evaluation = Evaluation(trained, checkpoint, changes, None, self._config(first))
            evaluation.inputs[0] = used
            evaluation.inputs += [*self._lost_inputs(first, evaluation.inputs), link]
            if first.kind == "recording":  # Its dataset is kept only in its run's folder.
                with TemporaryDirectory() as x, mock.patch.dict(os.environ, MINARI_DATASETS_PATH=x):
                    record_with(evaluation, "rerun-v0")
            else:
                evaluation.run()
        return evaluation.folder

    def _config(self, first: Record) -> dict[str, Any]:
        """The run's settings, with the paths that its weights and dataset have on this machine."""
        given = {change.key for change in self.changes}
        named = [x for x in first.inputs if x.role.endswith(("init_from", "algo.dataset"))]
        paths = [Override(x.role, str(self._file_of(x))) for x in named if x.role not in given]
        return apply(config_of(self.run), paths)

    def _lost_inputs(self, first: Record, found: list[Input]) -> list[Input]:
        """The first run's inputs that `found` lacks, since a copy of weights names no run."""
        roles = {x.role for x in found} | {change.key for change in self.changes}
        return [x for x in first.inputs if x.sha256 and x.role not in roles]

    def _folder_of(self, used: Input) -> Path:
        if not (folder := index.find(used.id, self.run.dir)):
            raise ConfigError(
                f"{self.run.dir} needs the run {used.id} ({used.role}), which cannot be found. "
                "Pull it, or if it has moved, show where with: asyncrl runs list FOLDER"
            )
        return folder

    def _file_of(self, used: Input) -> Path:
        """The file that the run used: its own copy, or else the unchanged original."""
        if (kept := tracking.used_file(self.run.dir, used.sha256)).is_file():
            return kept
        path = self._folder_of(used) / (used.file or "")
        if not (used.file and path.exists()) or (
            used.sha256 and artifacts.describe(path).sha256 != used.sha256
        ):
            raise ConfigError(
                f"{self.run.dir} used {used.file} of the run {used.id}, which has since trained on "
                "and no longer has those weights."
            )
        return path


def differences(first: Record, second: Record) -> Iterator[str]:
    """Yield lines that compare the scores, packages and hardware of a run and its re-run."""
    yield f"Run {second.id} is a re-run of {first.id}."
    before, after = first.outcome.return_mean, second.outcome.return_mean
    if before is None or after is None:
        yield "Score: they cannot be compared, because one has no mean return."
    else:
        yield f"Score: {before:,.5g} then, {after:,.5g} now ({after - before:+,.3g})."
    if not first.starts:
        yield "Packages: those of the first run were not recorded."
        return
    for title, field in (("Packages", "packages"), ("Hardware", "hardware")):
        old, new = (getattr(each.starts[-1], field) for each in (first, second))
        changed = [name for name in sorted(old.keys() & new.keys()) if old[name] != new[name]]
        lines = [f"{name} {old[name]} -> {new[name]}" for name in changed]
        for when, names in (("then", old.keys() - new.keys()), ("now", new.keys() - old.keys())):
            if names:
                lines.append(f"only {when}: {', '.join(sorted(names))}")
        yield f"{title}:" if lines else f"{title}: the same."
        yield from (f"  {line if line.isprintable() else repr(line)}" for line in lines)


def rerun(
    run: PathLike, /, *, trust: bool = False, quiet: bool = False, **overrides: object
) -> Run:
    """Do a run again with its own config and code, as a new run that is linked to it.

    Unless `quiet`, this prints how the weights, the score and the packages differ. It warns if
    weights that should match do not.
    """
    again = Rerun(Run(run), changes_of(overrides), trust, quiet)
    new = again.do(lambda session: start(session, Display(quiet)))
    if again.mismatch:
        warnings.warn(again.mismatch, stacklevel=2)
    return new


def evaluate(
    run: PathLike,
    /,
    episodes: int = 10,
    *,
    checkpoint: str | int = "last",
    deterministic: bool = True,
    video: PathLike | None = None,
    trust: bool = False,
    **overrides: object,
) -> dict[str, Any]:
    """Play whole episodes with the run's Loop and services, and give the env's own returns.

    The result has `episodes`, `return_mean`, `return_std`, `returns` and more. `checkpoint` is
    `last`, `best`, a number of env steps or a file. `video` is a file for the first episode.
    The evaluation is itself a run, and is then the last of `Run(run).evaluations`.
    """
    changes = changes_of({"eval": {"episodes": episodes, "deterministic": deterministic}})
    return score(Run(run), checkpoint, changes + changes_of(overrides), video, trust)[0]


def score(
    run: Run,
    checkpoint: str | int,
    changes: Sequence[Override],
    video: PathLike | None,
    trust: bool,
) -> tuple[dict[str, Any], Path]:
    """Evaluate a run. Return the result, and the folder of the tracked evaluation."""
    if run.head.is_external:
        if checkpoint != "last":
            raise ConfigError(f"{run.dir} has one saved agent, and no checkpoints to choose from.")
        return external.evaluate(run, changes, video, trust)
    with using(run, trust):
        evaluation = Evaluation(run, checkpoint, changes, video)
        return evaluation.run(), evaluation.folder

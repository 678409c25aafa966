"""Doing a run again, and telling how the two differ."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from asyncrl.errors import ConfigError
from asyncrl.registry import external
from asyncrl.runs import Run, artifacts, index, modules, tracking
from asyncrl.runs.record import Input, Record
from asyncrl.training.compose import replace_env
from asyncrl.training.evaluation import Evaluation
from asyncrl.training.overrides import Override, apply, from_values
from asyncrl.training.recording import RAW, record_with
from asyncrl.training.session import Session
from asyncrl.training.trust import config_of, using


@dataclass
class Repeat:
    run: Run
    changes: Sequence[Override]
    trust: bool
    quiet: bool

    def do(self, train: Callable[[Session], Run | None]) -> Any:
        """Gives the new run, or None after SLURM's dry run."""
        first, link = (
            tracking.describe(self.run.dir, Record),
            tracking.as_input(self.run.dir, "rerun"),
        )
        if tracking.is_external(self.run):
            external.check_run(self.run, self.trust)
            config = apply(self.run.config, [Override("run.dir", None), *self.changes])
            new: Run | None = external.start(
                config, self.run.dir / external.SOURCE, self.quiet, [link]
            )
        elif used := first.input("evaluated"):
            new = Run(self._evaluate(first, used, link))
        else:
            for key in {"algo", "env"} & {change.key for change in self.changes}:
                raise ConfigError(f"A re-run keeps its {key}. Set one of its keys, or use train.")
            with using(self.run, self.trust, saved_code=True):
                config = apply(self._config(first), [Override("run.dir", None)])
                config = apply(config, replace_env(list(self.changes)))
                session = Session.new(config, root=self.run.dir / modules.FOLDER)
                session.inputs.append(link)
                new = train(session)
        if new and not self.quiet and new.summary["status"] != "running":
            print(*differences(first, tracking.describe(new.dir, Record)), sep="\n")
        return new

    def _evaluate(self, first: Record, used: Input, link: Input) -> Path:
        trained = Run(self._folder_of(used))
        if tracking.is_external(trained):
            external.check_run(trained, self.trust)
            changes = [*from_values(self.run.config), *self.changes]
            return external.evaluate(trained, changes, None, [link])[1]
        if not used.file:
            raise ConfigError(f"Run {first.id} evaluated a checkpoint that was in no run's folder.")
        with using(self.run, self.trust, saved_code=True):
            changes = [*self.changes, *RAW * (first.kind == "recording")]
            evaluation = Evaluation(
                trained, str(self._file_of(used)), changes, None, self._config(first)
            )
            evaluation.inputs.append(link)
            if first.kind == "recording":
                with _datasets_elsewhere():
                    record_with(evaluation, "rerun-v0")
            else:
                evaluation.run()
        return evaluation.folder

    def _config(self, first: Record) -> dict[str, Any]:
        """Its settings, with the paths that its inputs have here."""
        given = {change.key for change in self.changes}
        named = [x for x in first.inputs if x.role.endswith(("init_from", "algo.dataset"))]
        paths = [Override(x.role, str(self._file_of(x))) for x in named if x.role not in given]
        return apply(config_of(self.run), paths)

    def _folder_of(self, used: Input) -> Path:
        if not (folder := index.find(used.id, self.run.dir)):
            raise ConfigError(
                f"{self.run.dir} needs the run {used.id} ({used.role}), which cannot be found. "
                "Pull it, or if it has moved, show where with: asyncrl runs list FOLDER"
            )
        return folder

    def _file_of(self, used: Input) -> Path:
        path = self._folder_of(used) / (used.file or "")
        if not path.exists() or (used.sha256 and artifacts.describe(path).sha256 != used.sha256):
            raise ConfigError(
                f"{self.run.dir} used {used.file} of the run {used.id}, which has since trained on "
                "and no longer has those weights."
            )
        return path


def differences(first: Record, second: Record) -> Iterator[str]:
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
            lines += [f"only {when}: {', '.join(sorted(names))}"] * bool(names)
        yield f"{title}:" if lines else f"{title}: the same."
        yield from (f"  {line if line.isprintable() else repr(line)}" for line in lines)


@contextlib.contextmanager
def _datasets_elsewhere() -> Iterator[None]:
    """The dataset of a re-run is kept only in its run's folder."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder),
    ):
        yield

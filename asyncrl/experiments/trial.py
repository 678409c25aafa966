"""One trial: a run that starts in its folder, or goes on from what is there."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl.cluster.start import start
from asyncrl.config import schema
from asyncrl.config.overrides import Override, apply
from asyncrl.config.plan import Plan
from asyncrl.errors import ConfigError, PartFailed, suggest
from asyncrl.experiments.earlier import FREE, EarlierTrials
from asyncrl.experiments.worker import printing_to
from asyncrl.launch.launcher import STOP_GRACE, Interrupt, Launcher
from asyncrl.runs import Run, modules, provenance, record
from asyncrl.runs.folder import check_unused, locked
from asyncrl.runs.metrics import Row
from asyncrl.training.attempt import LIVE
from asyncrl.training.display import Display
from asyncrl.training.session import Session

_WRITTEN_FIRST = [".lock", LIVE, record.NAME, provenance.PATCH, modules.FOLDER, "used"]
_WRITTEN_FIRST += ["summary.json", ".*.partial"]
"""What a run writes before its config.yaml."""


Train = Callable[[Session], object]
"""Trains a session to its end."""


class Trial(NamedTuple):
    """A run's folder, and all of its settings."""

    folder: Path
    values: dict[str, Any]

    @property
    def steps(self) -> int | None:
        return self.values["stop"]["steps"]

    @property
    def has_begun(self) -> bool:
        return (self.folder / "config.yaml").exists()

    def attempt(self, train: Train) -> str | None:
        """Train the trial, and return why it failed if it did."""
        try:
            train(self.session())
        except (ConfigError, PartFailed, OSError) as error:
            return str(error)
        return None

    def attempt_in_worker(self, launcher: Launcher) -> str | None:
        """As `attempt`, with all that this process prints going to the trial's train.log."""

        class Logged(Display):
            def start(self, plan: Plan, folder: Path, earlier: list[Row], step: int) -> None:
                stack.enter_context(printing_to(folder / "logs" / "train.log"))
                super().start(plan, folder, earlier, step)

        def train(session: Session) -> None:
            if Interrupt.pending():
                raise KeyboardInterrupt
            start(session, Logged(), launcher)

        with contextlib.ExitStack() as stack:
            return self.attempt(train)

    def session(self) -> Session:
        """A new session, or one that resumes from the last checkpoint in the folder."""
        if not self.has_begun:
            self._clear_false_start()
            return Session.new(apply(self.values, [Override("run.dir", str(self.folder))]))
        # A trial whose sweep was killed a moment ago may still be saving.
        with locked(self.folder, STOP_GRACE):
            pass
        changes = [Override(key, self.values[key]) for key in (*FREE, "stop")]
        return Session.resumed(Run(self.folder), changes, "last")

    def check_folder(self, session: Session, earlier: EarlierTrials) -> None:
        """Refuse a folder that holds anything but this trial, which `session` would start."""
        if not self.has_begun:
            self._clear_false_start()
            return check_unused(self.folder)
        earlier.check(Run(self.folder), session)

    def _clear_false_start(self) -> None:
        """Remove what a run left that was killed before it had written its settings."""
        if (self.folder / ".lock").exists() and not (self.folder / "checkpoints").exists():
            with locked(self.folder, STOP_GRACE):
                if self.has_begun:
                    return
            for path in [x for pattern in _WRITTEN_FIRST for x in self.folder.glob(pattern)]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def complete(values: dict[str, Any]) -> dict[str, Any]:
    """Check the settings, and fill in every default."""
    return schema.unparse(*schema.parse(values))


def usual_metric(plan: Plan) -> str:
    return "eval/return_mean" if plan.offline else "return_mean"


def last_score(folder: Path, metric: str) -> float | None:
    """The last value of a metric in a finished trial. A NaN gives None."""
    rows = Run(folder).metrics
    if metric not in (known := {key for row in rows for key in row}):
        raise ConfigError(
            f"{folder} has no metric {metric}. {suggest(metric, known)} To go on: "
            f"asyncrl resume {folder.parent} --metric NAME"
        )
    return next(row[metric] for row in reversed(rows) if metric in row)

"""One trial: a run that starts in its folder, or goes on from what is there."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from asyncrl.config import schema
from asyncrl.config.overrides import Override, apply
from asyncrl.config.plan import Plan
from asyncrl.errors import ConfigError
from asyncrl.launch.launcher import STOP_GRACE
from asyncrl.runs import Run, modules, provenance, record
from asyncrl.runs.files import flatten
from asyncrl.runs.folder import check_unused, locked
from asyncrl.runs.metrics import Row
from asyncrl.training.attempt import LIVE
from asyncrl.training.session import Session

FREE = "launcher", "slurm", "faults", "network", "checkpoint"
"""The settings that may change when a sweep goes on."""

_WRITTEN_FIRST = [".lock", LIVE, record.NAME, provenance.PATCH, modules.FOLDER, "used"]
_WRITTEN_FIRST += ["summary.json", ".*.partial"]
"""What a run writes before its config.yaml."""


class Trial(NamedTuple):
    folder: Path
    values: dict[str, Any]
    """Every setting."""

    @property
    def has_begun(self) -> bool:
        return (self.folder / "config.yaml").exists()

    def session(self) -> Session:
        if not self.has_begun:
            self.clear_false_start()
            return Session.new(apply(self.values, [Override("run.dir", str(self.folder))]))
        # A trial whose sweep was killed a moment ago may still be saving.
        with locked(self.folder, STOP_GRACE):
            pass
        changes = [Override(key, self.values[key]) for key in (*FREE, "stop")]
        return Session.resumed(Run(self.folder), changes, "last")

    def check_folder(self, plan: Plan) -> None:
        """Refuse a folder that holds anything but this trial."""
        if not self.has_begun:
            self.clear_false_start()
            return check_unused(self.folder)
        had, wanted = settings_of(Run(self.folder).config), settings_of(plan.values)
        # A stored run lacks the settings that are newer than it, and an argument may be added.
        keys = [key for key in had | wanted if key in had or ".kwargs." in key]
        for key in (key for key in keys if had.get(key) != wanted.get(key)):
            raise ConfigError(
                f"{self.folder} has other {key.partition('.')[0]} settings than this trial: "
                f"{key}={had.get(key)} and not {wanted.get(key)}. "
                "Give the same command as before, or choose another run.dir."
            )

    def clear_false_start(self) -> None:
        """Remove what a run left that was killed before it had written its settings."""
        if (self.folder / ".lock").exists() and not (self.folder / "checkpoints").exists():
            with locked(self.folder, STOP_GRACE):
                if self.has_begun:
                    return
            for path in [x for pattern in _WRITTEN_FIRST for x in self.folder.glob(pattern)]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def complete(values: dict[str, Any]) -> dict[str, Any]:
    """Checked, and with every default."""
    return schema.unparse(*schema.parse(values))


def settings_of(values: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, those that make it the trial that it is. Its machine chooses the groups."""
    kept = flatten({key: x for key, x in values.items() if key not in FREE})
    return {key: x for key, x in kept.items() if key not in ("run.dir", "actors.groups")}


def usual_metric(plan: Plan) -> str:
    return "eval/return_mean" if plan.offline else "return_mean"


def last_value(rows: list[Row], metric: str) -> float | None:
    """None if there is none, or if the last was NaN."""
    return next((row[metric] for row in reversed(rows) if metric in row), None)

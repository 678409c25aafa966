"""A sweep's folder: its journal, and the status of each trial as read from the trial's run."""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from asyncrl.config.plan import Plan
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.experiments import journal
from asyncrl.experiments.journal import Entry, Journal, Kind
from asyncrl.runs import Run, jobs
from asyncrl.runs.files import absolute, flatten
from asyncrl.runs.folder import locked, new_folder
from asyncrl.runs.secrets import hide

UNDER_WAY = "running", "starting", "queued", "stopping"


class Summary(msgspec.Struct):
    """What a sweep reads in a trial's summary.json. A trial that has not begun has no status."""

    status: str | None = None
    env_steps: int = 0
    return_mean: float | None = None
    stopped_by: str | None = None

    def has_reached(self, steps: int | None) -> bool:
        """A member of a population ends each generation as a finished run with steps to go."""
        goes_on = self.stopped_by == "stop.steps" and self.env_steps < (steps or 0)
        return self.status == "finished" and not goes_on


class TrialRow(NamedTuple):
    """One row of a sweep's table."""

    entry: Entry
    status: str
    env_steps: int
    score: float | None
    error: str | None


class SweepFolder:
    """If the journal lists no trials, as under Hydra's plugins, the folder's runs are listed."""

    def __init__(self, root: Path, journal: Journal, saves: bool = True) -> None:
        self.root, self.journal, self._saves = root, journal, saves
        self.running: Collection[Path] | None = None
        """The folders that the executor is training. If None, their locks and SLURM are asked."""
        self._finished: dict[tuple[Path, int], Summary] = {}
        self._configs: dict[Path, dict[str, Any]] = {}

    def folder(self, entry: Entry) -> Path:
        return self.root / entry.dir

    def save(self) -> None:
        if self._saves:
            journal.write(self.root, self.journal)

    def summary(self, entry: Entry) -> Summary:
        folder = self.folder(entry)
        try:
            (folder / "config.yaml").stat()
            version = folder, (folder / "summary.json").stat().st_mtime_ns
        except FileNotFoundError:
            return Summary()
        summary = self._finished.get(version) or msgspec.convert(Run(folder).summary, Summary)
        # Two writes can have the same time, so only a summary that is final is kept.
        if summary.status == "finished":
            self._finished[version] = summary
        return summary

    def is_under_way(self) -> bool:
        return any(row.status in UNDER_WAY for row in self.rows())

    def rows(self) -> list[TrialRow]:
        return [self._row(entry) for entry in self._entries()]

    def raise_if_any_failed(self) -> None:
        entries = self._entries()
        if failed := [x for x in entries if x.error or self.summary(x).status == "failed"]:
            folders = ", ".join(str(self.folder(entry)) for entry in failed)
            raise PartFailed(f"{len(failed)} of {len(entries)} trials failed: {folders}")

    def _row(self, entry: Entry) -> TrialRow:
        summary, error = self.summary(entry), entry.error
        status = self._status(entry, summary)
        score = summary.return_mean if self.journal.metric in (None, "return_mean") else entry.score
        if status == "failed" and (log := self.folder(entry) / "logs" / "error.log").exists():
            error = f"{error or ''}\n  The cause is in {os.path.relpath(log)}."
        return TrialRow(entry, status, summary.env_steps, score, error)

    def _status(self, entry: Entry, summary: Summary) -> str:
        folder = self.folder(entry)
        if entry.error or entry.verdict:
            return "failed" if entry.error else str(entry.verdict)
        if self.running and folder in self.running:
            return "running" if summary.status else "starting"
        if summary.has_reached(entry.steps):
            return "finished"
        if self.running is None and summary.status and summary.status != "finished":
            live = {} if summary.status == "failed" else jobs.live(folder)
            return jobs.status_of(Run(folder), summary.status, live)
        return "waiting"

    def _entries(self) -> list[Entry]:
        if self.journal.trials:
            return self.journal.trials
        folders = sorted(jobs.search(self.root, inputs=False), key=lambda x: (len(str(x)), x))
        for folder in set(folders) - self._configs.keys():
            self._configs[folder] = flatten(Run(folder).config) | {"run.dir": None}
        configs = [self._configs[folder] for folder in folders]
        return [
            Entry(os.path.relpath(folder, self.root), varied, config["stop.steps"])
            for folder, config, varied in zip(folders, configs, keep_varied(configs), strict=True)
        ]


class Watcher(Protocol):
    """Shows a sweep to the user. `show` is called often while trials run, and `finish` once."""

    def say(self, text: str) -> None: ...

    def show(self, sweep: SweepFolder) -> None: ...

    def finish(self, sweep: SweepFolder) -> None: ...


def keep_varied(settings: list[dict[str, object]]) -> list[dict[str, object]]:
    """Keep, of each trial's settings, those that are not the same in every trial."""
    keys = dict.fromkeys(key for each in settings for key in each)
    varied = [key for key in keys if len({repr(each.get(key)) for each in settings}) > 1]
    return [{key: each.get(key) for key in varied} for each in settings]


def choose_root(plan: Plan, label: str) -> Path:
    """The plan's `run.dir`, or else a new folder in runs/."""
    if wanted := plan.values["run"]["dir"]:
        return absolute(wanted)
    if plan.config.launcher == "slurm":  # The folder is not made yet, as this may be a dry run.
        return absolute(time.strftime(f"runs/%Y%m%d-%H%M%S-{label}"))
    return new_folder(None, f"{label}-{plan.name}")


@contextlib.contextmanager
def open_sweep(root: Path | None, kind: Kind) -> Iterator[SweepFolder]:
    """Hold a sweep's folder for this command. A sweep with no common folder saves no journal."""
    if root is None:
        yield SweepFolder(Path.cwd(), Journal(), saves=False)
        return
    journal.check_root(root, kind)
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"The sweep's folder cannot be made: {error}. Set run.dir.") from None
    with locked(root, busy="is in use by another command. Stop that one first."):
        kept = journal.read(root) if (root / journal.NAME).exists() else Journal(kind=kind)
        kept.command, kept.cwd = hide(sys.argv[1:]), str(Path.cwd())
        try:
            yield SweepFolder(root, kept)
        except KeyboardInterrupt as interrupt:
            state = str(interrupt).partition("To go on")[0].strip()
            again = f"To go on: asyncrl resume {shlex.quote(str(root))}"
            raise KeyboardInterrupt(f"{state} {again}".strip()) from None

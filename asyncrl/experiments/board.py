"""How each trial of a sweep stands, as read from its folder."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from asyncrl.experiments.journal import Entry, Journal
from asyncrl.runs import Run, jobs
from asyncrl.runs.files import flatten

UNDER_WAY = "running", "starting", "queued", "stopping"


class Standing(NamedTuple):
    trial: str
    status: str
    env_steps: int | None
    total: int | None
    score: float | None
    settings: dict[str, Any]
    error: str | None


class Board:
    """A journal that lists no trials stands for the runs that are in its folder."""

    def __init__(self, root: Path, journal: Journal) -> None:
        self.root, self.journal = root, journal
        self.active: Collection[Path] | None = None
        """The folders that are being trained. None leaves that to their locks and to SLURM."""
        self._summaries: dict[Path, tuple[int, dict[str, Any]]] = {}
        self._configs: dict[Path, dict[str, Any]] = {}

    def folder(self, entry: Entry) -> Path:
        return self.root / entry.dir

    def summary(self, entry: Entry) -> dict[str, Any]:
        """Empty until the trial has begun."""
        folder = self.folder(entry)
        try:
            (folder / "config.yaml").stat()
            changed = (folder / "summary.json").stat().st_mtime_ns
        except FileNotFoundError:
            return {}
        known = self._summaries.get(folder)
        # Two writes can have the same time, so only what will not change again is kept.
        if not known or known[0] != changed or known[1]["status"] != "finished":
            known = self._summaries[folder] = changed, Run(folder).summary
        return known[1]

    def standings(self) -> list[Standing]:
        return [self._standing(entry) for entry in self.journal.trials or self._found()]

    def is_under_way(self) -> bool:
        entries = self.journal.trials or self._found()
        return any(self._standing(entry).status in UNDER_WAY for entry in entries)

    def _standing(self, entry: Entry) -> Standing:
        summary, folder = self.summary(entry), self.folder(entry)
        status = self._status(entry, summary.get("status"))
        if status == "finished" and summary.get("stopped_by") == "stop.steps":
            # A member of a population ends each generation as a finished run.
            status = "waiting" if summary["env_steps"] < (entry.steps or 0) else status
        usual = self.journal.metric in (None, "return_mean")
        score = summary.get("return_mean") if usual else entry.score
        error = entry.error
        if status == "failed" and (log := folder / "logs" / "error.log").exists():
            error = f"{error or ''}\n  The cause is in {os.path.relpath(log)}."
        steps = summary.get("env_steps")
        return Standing(entry.dir, status, steps, entry.steps, score, entry.settings, error)

    def _status(self, entry: Entry, written: str | None) -> str:
        folder = self.folder(entry)
        if entry.error or entry.verdict:
            return "failed" if entry.error else str(entry.verdict)
        if self.active is not None:
            if folder in self.active:
                return "running" if written else "starting"
            return "finished" if written == "finished" else "waiting"
        if written in ("running", "interrupted"):
            return jobs.status_of(Run(folder), written, jobs.live(folder))
        return written or "waiting"

    def _found(self) -> list[Entry]:
        folders = sorted(jobs.search(self.root, inputs=False), key=lambda x: (len(str(x)), x))
        for folder in set(folders) - self._configs.keys():
            self._configs[folder] = flatten(Run(folder).config)
        configs = [self._configs[folder] for folder in folders]
        keys = dict.fromkeys(key for x in configs for key in x if key != "run.dir")
        varied = [key for key in keys if len({repr(x.get(key)) for x in configs}) > 1]
        return [
            Entry(
                os.path.relpath(folder, self.root), {k: x.get(k) for k in varied}, x["stop.steps"]
            )
            for folder, x in zip(folders, configs, strict=True)
        ]


class Watcher(Protocol):
    """Shows a sweep to the user."""

    def say(self, text: str) -> None: ...

    def show(self, board: Board) -> None:
        """Called often while trials run."""

    def finish(self, board: Board) -> None: ...

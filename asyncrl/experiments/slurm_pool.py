"""Trials as SLURM jobs, for a search that waits for their results."""

import time
from collections.abc import Sequence
from pathlib import Path

from asyncrl.cluster.submission import submit
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.experiments.trial import Trial
from asyncrl.launch import slurm
from asyncrl.runs import Run, jobs

_TICK = 0.2
_SECONDS_PER_SQUEUE = 5.0


class SlurmPool:
    """Its jobs outlive it, and the next pool takes over those that are still live."""

    def __init__(self, root: Path, slots: int) -> None:
        self._root, self.slots = root, slots
        self.active: dict[Path, list[str]] = {}
        self._refused: dict[Path, str | None] = {}
        self._stopped: set[Path] = set()
        self._asked = time.monotonic()

    def start(self, trials: Sequence[Trial]) -> None:
        """As one array."""
        sessions = []
        for trial in trials:
            try:
                if not jobs.live(trial.folder):
                    sessions.append(trial.session())
            except slurm.NoAnswer:
                raise
            except (ConfigError, PartFailed) as error:
                self._refused[trial.folder] = str(error)
        if sessions:
            submit(sessions, lambda _: None, self._root)
        self.active |= {trial.folder: jobs.ids(trial.folder) for trial in trials}

    def stop(self, folder: Path) -> None:
        self._stopped.add(folder)
        for job in jobs.live(folder):
            slurm.cancel(job)

    def wait(self) -> dict[Path, str | None]:
        time.sleep(_TICK)
        ended, self._refused = self._refused, {}
        if time.monotonic() > self._asked + _SECONDS_PER_SQUEUE:
            left = [x for x, ids in self.active.items() if all(map(slurm.has_left, ids))]
            ended |= {folder: self._error(folder) for folder in left if folder not in ended}
            self._asked = time.monotonic()
        for folder in ended:
            del self.active[folder]
        return ended

    def close(self) -> None:
        pass

    def _error(self, folder: Path) -> str | None:
        if folder in self._stopped or Run(folder).summary["status"] == "finished":
            return None
        return f"Its job ended before the run did. See: asyncrl logs {folder}"

"""The placement that runs trials as SLURM jobs."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from asyncrl.cluster.submission import submit
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.experiments.trial import Ended, Trial
from asyncrl.launch import slurm
from asyncrl.runs import Run, jobs

_SECONDS_PER_WAIT = 0.2
_SECONDS_PER_SQUEUE = 5.0


class SlurmJobs:
    """The jobs outlive the command, and the next command takes over those that are still live."""

    def __init__(self, root: Path, say: Callable[[str], None]) -> None:
        self._root, self._say = root, say
        self._job_ids: dict[Path, list[str]] = {}
        self._asked = time.monotonic()

    def start(self, trials: Sequence[Trial]) -> list[Ended]:
        """Submit the trials as one job array."""
        sessions, refused = [], []
        for trial in trials:
            try:
                if not jobs.live(trial.folder):
                    sessions.append(trial.session())
            except slurm.NoAnswer:
                raise
            except (ConfigError, PartFailed) as error:
                refused.append(Ended(trial.folder, str(error)))
        if sessions:
            submit(sessions, self._say, self._root)
        queued = {x.folder for x in trials} - {x.folder for x in refused}
        self._job_ids |= {folder: jobs.ids(folder) for folder in sorted(queued)}
        return refused

    def wait(self) -> list[Ended]:
        time.sleep(_SECONDS_PER_WAIT)
        if time.monotonic() < self._asked + _SECONDS_PER_SQUEUE:
            return []
        left = [folder for folder, ids in self._job_ids.items() if all(map(slurm.has_left, ids))]
        self._asked = time.monotonic()
        return [self._ended(folder) for folder in left]

    def stop(self, folder: Path) -> None:
        for job in jobs.live(folder):
            slurm.cancel(job)

    def close(self) -> None: ...

    def _ended(self, folder: Path) -> Ended:
        del self._job_ids[folder]
        if Run(folder).summary["status"] == "finished":
            return Ended(folder, None)
        return Ended(folder, f"Its job ended before the run did. See: asyncrl logs {folder}")

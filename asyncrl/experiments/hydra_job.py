"""What one of Hydra's launchers calls for each trial, here or on another machine."""

import contextlib
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import filelock
from hydra.core.hydra_config import HydraConfig

from asyncrl.cluster.start import start
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.errors import ConfigError, suggest
from asyncrl.experiments import shares
from asyncrl.experiments.trial import Trial, last_value
from asyncrl.launch.launcher import Interrupt
from asyncrl.launch.signals import WARNING
from asyncrl.runs import Run
from asyncrl.training.display import Display
from asyncrl.training.session import Session

_SECONDS_PER_LOOK = 0.2
_training = threading.Lock()


@dataclass
class Job:
    composer: Composer
    root: Path
    at_once: int
    """How many trials share this machine."""
    metric: str | None
    """What the sweeper is given."""
    origin: tuple[str, int] = field(default_factory=lambda: (socket.gethostname(), os.getpid()))

    def __call__(self, _: object) -> float | None:
        """A trial that has begun in its folder goes on, so a launcher may call this again."""
        if self.origin == (socket.gethostname(), os.getppid()):
            _end_with(os.getppid())
        hydra = HydraConfig.get()
        # Only now does Hydra know the job's number and folder, which settings may refer to.
        (changes,) = overrides.parse(list(hydra.overrides.task))
        with _training, self._holding_cores(), _passing_on_warning():
            plan = Session.new(self.composer.compose_job(changes, hydra.job.num).values).plan
            trial = Trial(Path(hydra.runtime.output_dir), plan.values)
            trial.check_folder(plan)
            if not (trial.has_begun and Run(trial.folder).summary["status"] == "finished"):
                start(trial.session(), Display(quiet=True))
        return _score(Run(trial.folder), self.metric) if self.metric else None

    @contextlib.contextmanager
    def _holding_cores(self) -> Iterator[None]:
        """Of the first slot that no other trial has."""
        with contextlib.ExitStack() as stack:
            for slot in range(self.at_once if shares.cores_of(0, self.at_once) else 0):
                with contextlib.suppress(filelock.Timeout):
                    stack.enter_context(filelock.FileLock(self.root / f".slot-{slot}", timeout=0))
                    stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
                    os.sched_setaffinity(0, shares.cores_of(slot, self.at_once))
                    break
            yield


def _score(run: Run, metric: str) -> float:
    if (score := last_value(rows := run.metrics, metric)) is None:
        known = {key for row in rows for key, x in row.items() if x is not None}
        raise ConfigError(f"{run.dir} has no value of {metric}. {suggest(metric, known)}")
    return score


@contextlib.contextmanager
def _passing_on_warning() -> Iterator[None]:
    """Once the run has saved, submitit's own handler of SLURM's warning requeues the job."""
    interrupt = Interrupt()
    try:
        with interrupt:
            yield
    except KeyboardInterrupt:
        if WARNING in interrupt.heard and callable(signal.getsignal(WARNING)):
            signal.raise_signal(WARNING)
        raise


@functools.cache
def _end_with(parent: int) -> None:
    """joblib's workers would go on training after their sweep was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_PER_LOOK)
        if _training.locked():
            os.kill(os.getpid(), signal.SIGTERM)
        with _training:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

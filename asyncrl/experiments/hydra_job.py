"""The function that one of Hydra's launchers calls for each trial, here or on another machine."""

import contextlib
import functools
import itertools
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
from asyncrl.errors import ConfigError
from asyncrl.experiments import shares
from asyncrl.experiments.earlier import EarlierTrials
from asyncrl.experiments.trial import Trial, last_score
from asyncrl.launch.launcher import Interrupt
from asyncrl.launch.signals import WARNING
from asyncrl.runs import Run
from asyncrl.training.display import Display
from asyncrl.training.session import Session

_SECONDS_PER_LOOK = 0.2
_training = threading.Lock()
_held: dict[Path, filelock.BaseFileLock] = {}
"""The slot that this process has in a sweep, by the sweep's folder."""


@dataclass
class Job:
    composer: Composer
    root: Path
    slots: list[dict[str, str]]
    """For each trial that this machine runs at once, the variables that show it its own GPUs."""
    metric: str | None
    """The metric whose last value is returned to the sweeper, if there is a sweeper."""
    earlier: EarlierTrials
    origin: tuple[str, int] = field(default_factory=lambda: (socket.gethostname(), os.getpid()))

    def __call__(self, _: object) -> float | None:
        """A trial that has begun in its folder goes on, so a launcher may call this again."""
        if self.origin == (socket.gethostname(), os.getppid()):
            _end_with(os.getppid())
        hydra = HydraConfig.get()
        # Only now does Hydra know the job's number and folder, which settings may refer to.
        (changes,) = overrides.parse(list(hydra.overrides.task))
        self._take_share()  # Before the plan, which asks CUDA for its devices and makes an env.
        with _training, _passing_on_warning():
            session = Session.new(self.composer.compose_job(changes, hydra.job.num).values)
            trial = Trial(Path(hydra.runtime.output_dir), session.plan.values)
            trial.check_folder(session, self.earlier)
            if not (trial.has_begun and Run(trial.folder).summary["status"] == "finished"):
                start(trial.session(), Display(quiet=True))
        if not self.metric:
            return None
        if (score := last_score(trial.folder, self.metric)) is None:
            raise ConfigError(f"{trial.folder} ended with no value of {self.metric}. Train longer.")
        return score

    def _take_share(self) -> None:
        """Hold this process to the cores and the GPUs of the first slot that is free.

        The process keeps the slot for its later trials, because CUDA reads its variable only once.
        """
        if len(self.slots) == 1 or self.root in _held:
            return
        for slot in itertools.cycle(range(len(self.slots))):
            lock = filelock.FileLock(self.root / f".slot-{slot}")
            # If all slots are taken, one is held by a worker that joblib is replacing.
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(_SECONDS_PER_LOOK if slot == len(self.slots) - 1 else 0)
                break
        _held[self.root] = lock
        os.environ.update(self.slots[slot])
        if cores := shares.cores_of(slot, len(self.slots)):
            os.sched_setaffinity(0, cores)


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
    """Save and exit once the sweep has been killed. joblib's workers would go on training."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_PER_LOOK)
        if _training.locked():
            os.kill(os.getpid(), signal.SIGTERM)
        with _training:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()

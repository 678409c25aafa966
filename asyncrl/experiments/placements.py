"""The places where the executor runs trials: this process, worker processes and SLURM."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from asyncrl.cluster.submission import submit
from asyncrl.config.plan import Plan
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.experiments import shares, worker
from asyncrl.experiments.journal import Entry
from asyncrl.experiments.trial import Train, Trial
from asyncrl.launch import slurm
from asyncrl.launch.launcher import STOP_GRACE
from asyncrl.runs import Run, jobs
from asyncrl.runs.folder import mark_failed

_SECONDS_PER_WAIT = 0.1
_SECONDS_PER_SQUEUE = 5.0
_START = (
    "import sys; sys.path[:] = {path!r}; sys.argv[:] = {argv!r}\n"
    "from asyncrl.experiments.worker import serve; serve{args!r}"
)


class Ended(NamedTuple):
    """The folder of a trial that has ended, and why the trial failed if it did."""

    folder: Path
    error: str | None


class Placement:
    """The executor calls `start` whenever it has free slots, and `wait` in between."""

    def start(self, trials: Sequence[Trial]) -> list[Ended]:
        """Start the trials, and return those that have already ended."""
        raise NotImplementedError

    def wait(self) -> list[Ended]:
        """Wait for a moment, and return the trials that have ended since the last call."""
        return []

    def stop(self, folder: Path) -> None:
        """Ask a running trial to save and end."""

    def close(self) -> None:
        """End the processes that the placement has on this machine."""


class InThisProcess(Placement):
    """Trains a trial to its end within `start`, where a debugger can reach it."""

    def __init__(self, train: Train, entries: Mapping[Path, Entry]) -> None:
        self._train, self._entries = train, entries

    def start(self, trials: Sequence[Trial]) -> list[Ended]:
        (trial,) = trials
        entry = self._entries[trial.folder]
        print(f"Trial {entry.dir}:", *(f"{k}={x}" for k, x in entry.settings.items()), flush=True)
        if error := trial.attempt(self._train):
            print(error, flush=True)
        return [Ended(trial.folder, error)]


class _Worker:
    """A process that runs `worker.serve` on one slot's share of the cores and the GPUs."""

    def __init__(self, plans: Sequence[Plan], slot: int, slots: int) -> None:
        self.connection, theirs = Pipe()
        launcher = "local" if any(x.config.launcher == "local" for x in plans) else "inline"
        with theirs:
            args = theirs.fileno(), shares.cores_of(slot, slots), launcher
            code = _START.format(path=list(map(str, sys.path)), argv=sys.argv, args=args)
            self.process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C goes to the sweep, which stops the rest.
                env=os.environ | shares.gpu_environment(plans, slot, slots),
            )

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # If the process has died, `Workers.wait` reports it.
            self.connection.send_bytes(message)


class Workers(Placement):
    """Each slot has a worker that lasts for many trials, so that torch is imported only once."""

    def __init__(self, plans: Sequence[Plan], slots: int) -> None:
        self._plans, self._slots = plans, slots
        self._slot_of: dict[Path, int] = {}
        self._workers: dict[int, _Worker] = {}
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, trials: Sequence[Trial]) -> list[Ended]:
        for trial in trials:
            slot = min(set(range(self._slots)) - set(self._slot_of.values()))
            if slot not in self._workers:
                self._workers[slot] = _Worker(self._plans, slot, self._slots)
                self._processes = [x for x in self._processes if x.poll() is None]
                self._processes.append(self._workers[slot].process)
            self._slot_of[trial.folder] = slot
            self._workers[slot].send(pickle.dumps(trial))
        return []

    def wait(self) -> list[Ended]:
        busy = {folder: self._workers[slot].connection for folder, slot in self._slot_of.items()}
        ready = wait(busy.values(), _SECONDS_PER_WAIT)
        return [self._receive(folder) for folder in busy if busy[folder] in ready]

    def stop(self, folder: Path) -> None:
        self._workers[self._slot_of[folder]].send(worker.STOP)

    def close(self) -> None:
        """Let the running trials save first, unless the user presses Ctrl-C a second time."""
        for each in self._workers.values():
            each.connection.close()
        deadline = time.monotonic() + STOP_GRACE
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process in self._processes:
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:
            for process in self._processes:
                process.kill()
                process.wait()

    def _receive(self, folder: Path) -> Ended:
        own = self._workers[slot := self._slot_of.pop(folder)]
        try:
            error = own.connection.recv()
        except (EOFError, OSError):
            own.process.kill()
            error = f"The trial's process ended with code {own.process.wait()}."
            if (folder / "config.yaml").exists():
                mark_failed(folder, Run(folder).summary, RuntimeError(error))
        # Whatever broke this trial may have broken the process for the next trial too.
        if error not in (None, worker.STOPPED):
            self._workers.pop(slot).connection.close()
        return Ended(folder, error)


class SlurmJobs(Placement):
    """The jobs outlive the command, and the next command takes over those that are still live."""

    def __init__(self, root: Path, say: Callable[[str], None]) -> None:
        self._root, self._say = root, say
        self._queued: list[Path] = []
        self._asked = time.monotonic()

    def start(self, trials: Sequence[Trial]) -> list[Ended]:
        """Submit the trials as one job array."""
        sessions, refused = [], []
        for trial in trials:
            try:
                if not jobs.live(trial.folder):
                    sessions.append(trial.session())
                self._queued.append(trial.folder)
            except slurm.NoAnswer:
                raise
            except (ConfigError, PartFailed) as error:
                refused.append(Ended(trial.folder, str(error)))
        if sessions:
            submit(sessions, self._say, self._root)
        return refused

    def wait(self) -> list[Ended]:
        time.sleep(_SECONDS_PER_WAIT)
        if time.monotonic() < self._asked + _SECONDS_PER_SQUEUE:
            return []
        left = [folder for folder in self._queued if all(map(slurm.has_left, jobs.ids(folder)))]
        self._asked = time.monotonic()
        self._queued = [folder for folder in self._queued if folder not in left]
        advice = "Its job ended before the run did. See: asyncrl logs"
        finished = [x for x in left if Run(x).summary["status"] == "finished"]
        return [Ended(x, None if x in finished else f"{advice} {x}") for x in left]

    def stop(self, folder: Path) -> None:
        for job in jobs.live(folder):
            slurm.cancel(job)

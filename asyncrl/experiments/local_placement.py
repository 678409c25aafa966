"""The two placements on this machine: in this process, and side by side in worker processes."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path

from asyncrl.config.plan import Plan
from asyncrl.experiments import shares, worker
from asyncrl.experiments.journal import Entry
from asyncrl.experiments.trial import Ended, Train, Trial
from asyncrl.launch.launcher import STOP_GRACE
from asyncrl.runs import Run
from asyncrl.runs.folder import mark_failed

_SECONDS_PER_WAIT = 0.1
_START = (
    "import sys; sys.path[:] = {path!r}; sys.argv[:] = {argv!r}\n"
    "from asyncrl.experiments.worker import serve; serve{args!r}"
)


class InThisProcess:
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

    def wait(self) -> list[Ended]:
        return []

    def stop(self, folder: Path) -> None: ...

    def close(self) -> None: ...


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


class Workers:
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

"""Trials side by side on this machine, each in a worker that is held to its share of it."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path

from asyncrl.config.plan import Plan
from asyncrl.experiments import shares, worker
from asyncrl.experiments.trial import Trial
from asyncrl.launch.launcher import STOP_GRACE
from asyncrl.runs import Run
from asyncrl.runs.folder import mark_failed

_TICK = 0.1
_START = (
    "import sys; sys.path[:] = {path!r}; sys.argv[:] = {argv!r}\n"
    "from asyncrl.experiments.worker import serve; serve{args!r}"
)


class _Worker:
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
        with contextlib.suppress(OSError):  # `wait` finds that it has died.
            self.connection.send_bytes(message)


class LocalPool:
    """A worker lasts for many trials, so that torch is not imported again for each."""

    def __init__(self, plans: Sequence[Plan], slots: int) -> None:
        self._plans, self.slots = plans, slots
        self.active: dict[Path, int] = {}
        self._workers: dict[int, _Worker] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stopped: set[Path] = set()

    def start(self, trials: Sequence[Trial]) -> None:
        for trial in trials:
            slot = min(set(range(self.slots)) - set(self.active.values()))
            if slot not in self._workers:
                self._workers[slot] = _Worker(self._plans, slot, self.slots)
                self._processes = [x for x in self._processes if x.poll() is None]
                self._processes.append(self._workers[slot].process)
            self.active[trial.folder] = slot
            self._workers[slot].send(pickle.dumps(trial))

    def stop(self, folder: Path) -> None:
        self._stopped.add(folder)
        self._workers[self.active[folder]].send(worker.STOP)

    def wait(self) -> dict[Path, str | None]:
        waiting = {self._workers[slot].connection: x for x, slot in self.active.items()}
        return dict(self._answer(waiting[each]) for each in wait(list(waiting), _TICK))  # type: ignore[index]

    def close(self) -> None:
        """Trials that are under way save first. A second Ctrl-C does not wait for that."""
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

    def _answer(self, folder: Path) -> tuple[Path, str | None]:
        own = self._workers[slot := self.active.pop(folder)]
        try:
            error = own.connection.recv()
            error = None if folder in self._stopped else error
        except (EOFError, OSError):
            own.process.kill()
            error = f"The trial's process ended with code {own.process.wait()}."
            if (folder / "config.yaml").exists():
                mark_failed(folder, Run(folder).summary, RuntimeError(error))
        if error:  # Whatever broke may have broken the process for the next trial too.
            self._workers.pop(slot).connection.close()
        return folder, error

"""Keeps a pool full of a sweep's trials, and its journal and its table up to date."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from asyncrl.config.plan import Plan
from asyncrl.experiments import journal, shares
from asyncrl.experiments.board import Board, Watcher
from asyncrl.experiments.journal import Entry
from asyncrl.experiments.local_pool import LocalPool
from asyncrl.experiments.slurm_pool import SlurmPool
from asyncrl.experiments.trial import Trial
from asyncrl.launch.launcher import Interrupt


class Pool(Protocol):
    slots: int

    @property
    def active(self) -> Collection[Path]: ...

    def start(self, trials: Sequence[Trial]) -> None: ...

    def stop(self, folder: Path) -> None:
        """It then ends with no error."""

    def wait(self) -> dict[Path, str | None]:
        """For a moment. Gives the trials that have ended, each with why it failed if it did."""

    def close(self) -> None: ...


class Scheduler:
    def __init__(self, board: Board, pool: Pool, watcher: Watcher, keep: bool) -> None:
        self.board, self._pool, self._watcher, self._keep = board, pool, watcher, keep
        self.running: dict[Path, Entry] = {}

    def save(self) -> None:
        if self._keep:
            journal.write(self.board.root, self.board.journal)

    def run(
        self,
        due: Iterator[tuple[Entry, Trial]],
        on_end: Callable[[Entry], None] = lambda _: None,
        on_tick: Callable[[], None] = lambda: None,
    ) -> None:
        """Until all have ended. Each is taken from `due` only when there is room for it."""
        pool = self._pool
        while not Interrupt.pending():
            room = range(pool.slots - len(pool.active))
            if taken := [pair for _, pair in zip(room, due, strict=False)]:
                self.save()
                self.running |= {trial.folder: entry for entry, trial in taken}
                pool.start([trial for _, trial in taken])
            if not self.running:
                return
            for folder, error in pool.wait().items():
                entry = self.running.pop(folder)
                # A signal to every process stops the trials too, and that is no failure.
                if not (error and Interrupt.pending()):
                    entry.error = error and _gist(error)
                    on_end(entry)
                    self.save()
            on_tick()
            self._watcher.show(self.board)
        apart = isinstance(pool, SlurmPool)
        raise KeyboardInterrupt(f"Its jobs go on until: asyncrl cancel {self.board.root}." * apart)

    def prune(self, entry: Entry) -> None:
        entry.verdict = "pruned"
        self.save()
        self._pool.stop(self.board.folder(entry))


@contextlib.contextmanager
def scheduling(
    board: Board,
    plans: Sequence[Plan],
    watcher: Watcher,
    jobs: int | None,
    most: int,
    keep: bool = True,
) -> Iterator[Scheduler]:
    """`most` is how many trials could run at once. Unless `keep`, no journal is written."""
    config = plans[0].config
    if config.launcher == "slurm":
        pool: Pool = SlurmPool(board.root, jobs or config.slurm.max_parallel)
        place = "as SLURM jobs"
    else:
        pool = LocalPool(plans, max(min(jobs or shares.count_slots(plans), most), 1))
        cores = len(shares.cores_of(0, pool.slots))
        place = f"on {cores} core{'s' * (cores > 1)} each" if cores else "on this machine"
    for note in dict.fromkeys(note for plan in plans for note in plan.notes):
        watcher.say(note)
    watcher.say(f"Trials run {pool.slots} at a time, {place}.")
    board.active = pool.active
    try:
        with Interrupt(), contextlib.closing(pool):
            scheduler = Scheduler(board, pool, watcher, keep)
            scheduler.save()
            yield scheduler
    finally:
        board.active = None
        watcher.finish(board)


def _gist(error: str) -> str:
    """A traceback's exception, or else the first line. The run's own log has it all."""
    after = error.rpartition("\n  File ")[2].splitlines()[1:] if "Traceback" in error else []
    return next((line for line in after if line[:1].strip()), error.partition("\n")[0])

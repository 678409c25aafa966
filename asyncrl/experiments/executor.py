"""The executor, which runs the trials of grids, searches and populations in any placement."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from asyncrl.config.plan import Plan
from asyncrl.errors import ConfigError
from asyncrl.experiments import shares
from asyncrl.experiments.journal import Entry
from asyncrl.experiments.placements import InThisProcess, Placement, SlurmJobs, Workers
from asyncrl.experiments.sweep_folder import SweepFolder, Watcher
from asyncrl.experiments.trial import Train, Trial
from asyncrl.launch.launcher import Interrupt


class Executor:
    """Keeps a placement supplied with trials, and records in the journal how each one ended."""

    def __init__(
        self,
        sweep: SweepFolder,
        plans: Sequence[Plan],
        watcher: Watcher,
        jobs: int | None,
        most: int,
        *,
        train_here: Train | None = None,
    ) -> None:
        """The plans' `launcher` chooses the placement. At most `most` trials are due at once.

        Only a grid gives `train_here`. It needs no result while trials run, so SLURM gets all of
        its trials at once, and without `jobs` its inline trials take turns in this process.
        """
        self.sweep, self._watcher = sweep, watcher
        self.running: dict[Path, Entry] = {}
        launchers = {plan.config.launcher for plan in plans}
        self._on_slurm = "slurm" in launchers
        self._waits = not (self._on_slurm and train_here)
        self._placement: Placement
        if not self._waits:
            self._slots, self._placement = most, SlurmJobs(sweep.root, watcher.say)
        elif self._on_slurm:
            self._slots = jobs or plans[0].config.slurm.max_parallel
            self._placement = SlurmJobs(sweep.root, say=lambda _: None)
            self._announce(plans, "as SLURM jobs")
        elif train_here and jobs is None and launchers == {"inline"}:
            self._slots, self._placement = 1, InThisProcess(train_here, self.running)
        else:
            self._slots = max(min(jobs or shares.count_slots(plans), most), 1)
            self._placement = Workers(plans, self._slots)
            cores = len(shares.cores_of(0, self._slots))
            each = f"on {cores} {'core' if cores == 1 else 'cores'} each"
            self._announce(plans, each if cores else "on this machine")

    def _announce(self, plans: Sequence[Plan], place: str) -> None:
        for note in dict.fromkeys(note for plan in plans for note in plan.notes):
            self._watcher.say(note)
        self._watcher.say(f"Trials run {self._slots} at a time, {place}.")

    @contextlib.contextmanager
    def open(self) -> Iterator["Executor"]:
        """Catch Ctrl-C for the block. After it, close the placement and show the final table."""
        self.sweep.running = self.running
        try:
            with Interrupt(), contextlib.closing(self._placement):
                yield self
        finally:
            self.sweep.running = None
            if self._waits or any(entry.error for entry in self.sweep.journal.trials):
                self._watcher.finish(self.sweep)

    def run(
        self,
        entries: Iterable[Entry],
        trial_of: Callable[[Entry], Trial],
        on_end: Callable[[Entry], object] = lambda _: None,
        on_tick: Callable[[], None] = lambda: None,
    ) -> None:
        """Run the trial of each entry, and call `on_end` once it has ended or needs no training.

        An entry is taken only when a slot is free, so a search can choose it from the results so
        far. A trial that failed earlier is tried again. `on_tick` is called while trials run.
        """
        remaining = iter(entries)
        while not Interrupt.pending():
            if trials := self._take(remaining, trial_of, on_end):
                self.sweep.save()
                ended = self._placement.start(trials)
            elif self.running and self._waits:
                on_tick()
                self._watcher.show(self.sweep)
                ended = self._placement.wait()
            else:
                return self.sweep.save()
            for folder, error in ended:
                entry = self.running.pop(folder)
                # A signal to every process stops the trials too, and that is no failure.
                if not (error and Interrupt.pending()):
                    entry.error = _cause(error) if error and not entry.verdict else None
                    on_end(entry)
                    self.sweep.save()
        advice = f"Its jobs go on until: asyncrl cancel {self.sweep.root}."
        raise KeyboardInterrupt(advice if self._on_slurm else "")

    def prune(self, entry: Entry) -> None:
        """Stop a running trial for good."""
        entry.verdict = "pruned"
        self.sweep.save()
        self._placement.stop(self.sweep.folder(entry))

    def _take(
        self,
        entries: Iterator[Entry],
        trial_of: Callable[[Entry], Trial],
        on_end: Callable[[Entry], object],
    ) -> list[Trial]:
        """Fill the free slots with the next trials that need training."""
        trials = []
        while len(self.running) < self._slots and (entry := next(entries, None)):
            entry.error = None
            try:
                trial = trial_of(entry)
            except ConfigError as error:  # Values that are fine alone may not go together.
                entry.error = str(error)
            if entry.error or entry.verdict or self.sweep.summary(entry).has_reached(trial.steps):
                on_end(entry)
            else:
                self.running[trial.folder] = entry
                trials.append(trial)
        return trials


def _cause(error: str) -> str:
    """A traceback's exception, or else the error's first line. The run's log has all of it."""
    after = error.rpartition("\n  File ")[2].splitlines()[1:] if "Traceback" in error else []
    return next((line for line in after if line[:1].strip()), error.partition("\n")[0])

"""The commands `asyncrl status`, `cancel` and `logs`, for runs and sweeps that are under way."""

import shutil
import sys
import time
from argparse import Namespace
from pathlib import Path

from asyncrl.cli.sweep_display import SweepDisplay
from asyncrl.errors import ConfigError
from asyncrl.experiments import journal
from asyncrl.experiments.sweep_folder import SweepFolder
from asyncrl.launch import slurm
from asyncrl.runs import jobs
from asyncrl.runs.files import absolute
from asyncrl.runs.folder import write_summary

_POLL_SECONDS = 0.5
_POLLS_PER_SQUEUE = 10


def run_status(arguments: Namespace) -> None:
    root = absolute(arguments.run)
    if not (root / journal.NAME).is_file():
        if arguments.follow:
            raise ConfigError(f"--follow is for a sweep. For a run: asyncrl logs {root} --follow")
        for run in jobs.runs_in(arguments.run):
            print(*jobs.describe(run), sep="\n")
        return
    sweep, display = SweepFolder(root, journal.read(root)), SweepDisplay()
    try:
        while arguments.follow and (jobs.is_held(root) or sweep.is_under_way()):
            display.show(sweep)
            time.sleep(_POLL_SECONDS * _POLLS_PER_SQUEUE)
            sweep.journal = journal.read(root)
    finally:
        display.finish(sweep)


def run_cancel(arguments: Namespace) -> None:
    live = {run: jobs.live(run.dir) for run in jobs.runs_in(arguments.run)}
    if not any(live.values()):
        raise ConfigError(f"{arguments.run} has no job in SLURM's queue. Ctrl-C stops a local run.")
    for run, states in live.items():
        for job, state in states.items():
            slurm.cancel(job)
            print(f"Cancelled job {job}. To go on later: asyncrl resume {run.dir}")
            if state.startswith("PENDING") and run.summary["status"] == "running":
                write_summary(run.dir, run.summary | {"status": "interrupted"})


def run_logs(arguments: Namespace) -> None:
    (run, *others), read, shown = jobs.runs_in(arguments.run), dict[Path, int](), None
    if others:
        raise ConfigError(f"{arguments.run} has several runs. Give one, such as {run.dir}.")
    if not (run.dir / "jobs.json").exists():
        raise ConfigError(f"{run.dir} was not submitted to SLURM. Its logs are in {run.dir}/logs.")
    while True:
        going = arguments.follow and not all(map(slurm.has_left, jobs.ids(run.dir)))
        going = going and shutil.which("squeue")
        for _ in range(_POLLS_PER_SQUEUE if going else 1):
            for path in jobs.log_files(run.dir):
                with path.open("rb") as file:
                    file.seek(read.get(path, 0))
                    news, read[path] = file.read(), file.tell()
                if news and path != shown:
                    print(f"==> {(shown := path).name} <==", flush=True)
                sys.stdout.buffer.write(news)
            sys.stdout.flush()
            time.sleep(_POLL_SECONDS * bool(going))
        if not going:
            return print(*jobs.describe(run), sep="\n")

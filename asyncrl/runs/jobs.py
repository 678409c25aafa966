"""Records a run's SLURM jobs in jobs.json and works out the run's real status, for `asyncrl
status`, `logs` and `cancel`, and for sweeps. It also finds the runs within a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from asyncrl.errors import ConfigError
from asyncrl.launch import slurm
from asyncrl.runs import index
from asyncrl.runs.files import FORMAT, PathLike, absolute, check_format, write_json
from asyncrl.runs.folder import locked
from asyncrl.runs.run import Run


class _Submission(msgspec.Struct):
    ids: list[str]
    logs: str
    """The folder of the jobs' output, relative to the run's folder."""


def write(run: Path, ids: list[str], logs: Path) -> None:
    content = {"format": FORMAT, "ids": ids, "logs": os.path.relpath(logs, run)}
    write_json(run / "jobs.json", content)


def ids(run: Path) -> list[str]:
    """The jobs of the run's latest submission. The job that has the learner is the first."""
    return _read(run).ids


def live(run: Path) -> dict[str, str]:
    """The SLURM state of each of the run's jobs that is queued or running."""
    return {job: state for job in ids(run) if (state := slurm.state(job))}


def are_ending(states: dict[str, str]) -> bool:
    return bool(states) and all(x.startswith("COMPLETING") for x in states.values())


def is_abandoned(run: Path) -> bool:
    """Whether the learner's job has left the queue, as it does after a plain `scancel`."""
    return any(map(slurm.has_left, ids(run)[:1]))


def log_files(run: Path) -> list[Path]:
    """The output file of each node. The learner's file, which shows the progress, is last."""
    jobs = _read(run)
    found = [sorted((run / jobs.logs).glob(f"{job}_*_log.out")) for job in jobs.ids]
    return [path for paths in found for path in paths][::-1]


def runs_in(folder: PathLike) -> list[Run]:
    """The run that `folder` names, or all runs below it, such as the trials of a sweep."""
    found = search(absolute(folder), inputs=False)
    found.sort(key=lambda path: (path.parent, len(path.name), path.name))
    return [Run(x) for x in found] or [Run(folder)]


def search(folder: Path, inputs: bool) -> list[Path]:
    """Find the run folders below `folder`. `inputs` adds the runs that came with a pulled run."""
    found = []
    for parent, folders, files in os.walk(folder):
        if "config.yaml" in files and "summary.json" in files:
            found.append(Path(parent))
            folders[:] = [x for x in folders if inputs and x == index.INPUTS]
        folders[:] = [x for x in folders if not x.startswith(".")]
        linked = [Path(parent, x) for x in folders if Path(parent, x).is_symlink()]
        found += [x for x in linked if (x / "summary.json").exists()]
    return found


def status_of(run: Run, status: str, jobs: dict[str, str]) -> str:
    """Correct the `status` in a run's summary by the run's lock and the states of its `jobs`."""
    if status == "running" and not (jobs or is_held(run.dir)):
        status = "stopped without warning"
    elif status in ("running", "interrupted") and are_ending(jobs):
        status = "stopping"
    elif status in ("running", "interrupted") and jobs and not is_held(run.dir):
        status = "starting" if any(x.startswith("RUNNING") for x in jobs.values()) else "queued"
    return status


def describe(run: Run) -> Iterator[str]:
    summary = {"return_mean": None, "env_steps": 0, "restarts": 0} | run.summary
    status = status_of(run, str(summary["status"]), jobs := live(run.dir))
    score = "-" if summary["return_mean"] is None else f"{summary['return_mean']:,.5g}"
    yield (
        f"{os.path.relpath(run.dir)}: {status}, step {summary['env_steps']:,}, return {score}, "
        f"{summary['restarts']} restarts" + "".join(f", job {k} {x}" for k, x in jobs.items())
    )
    if status == "failed" and (error := run.dir / "logs" / "error.log").exists():
        yield f"  The cause is in {os.path.relpath(error)}."
    if ids(run.dir) and not (jobs or log_files(run.dir)) and summary["status"] == "running":
        yield (
            "  Its job left no log, so it was cancelled or its nodes cannot see this folder. "
            "run.dir must be on a file system that they share."
        )


def is_held(run: Path) -> bool:
    """Whether a process holds the folder's lock, and so is still working in it."""
    try:
        with locked(run, patience=0):
            return False
    except ConfigError:
        return True


def _read(run: Path) -> _Submission:
    if not (path := run / "jobs.json").exists():
        return _Submission(ids=[], logs=".")
    try:
        check_format(content := msgspec.json.decode(path.read_bytes()), path)
        return msgspec.convert(content, _Submission)
    except msgspec.DecodeError:
        raise ConfigError(f"{path} is damaged. If no job is training the run, remove it.") from None

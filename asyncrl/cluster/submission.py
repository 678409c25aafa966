"""`launcher=slurm`: from checked sessions to queued jobs."""

import functools
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from asyncrl.cluster import dry_run, node
from asyncrl.cluster.resources import Request, check_fits, requests_of
from asyncrl.config.plan import Plan
from asyncrl.data import leaves
from asyncrl.errors import ConfigError
from asyncrl.launch import slurm
from asyncrl.planning.footprint import nodes_of
from asyncrl.runs import Run, jobs, snapshot
from asyncrl.runs.checkpoints import Checkpoints
from asyncrl.runs.files import absolute
from asyncrl.runs.folder import check_unused, locked, new_folder, write_config, write_summary
from asyncrl.training.metrics_logger import summarise
from asyncrl.training.progress import Progress
from asyncrl.training.session import Session

Say = Callable[[str], None]


def check_submission(sessions: Sequence[Session], root: Path | None) -> dict[str, Request]:
    """The request of each kind of job, once SLURM accepts them. A dry run gives none."""
    plan = sessions[0].plan
    kinds = requests_of(plan)
    for session in sessions:
        _check_importable(session.plan.values)
        if session.folder is None and session.plan.config.run.dir:
            check_unused(absolute(session.plan.config.run.dir))
        if session.plan.config.slurm != plan.config.slurm:
            raise ConfigError("The trials of an array share their slurm settings. Sweep others.")
        for kind, request in requests_of(session.plan).items():
            kinds[kind] = max(kinds[kind], request, key=lambda x: x.cpus)
    logs = root or sessions[0].folder or absolute(plan.config.run.dir or "runs/NEW")
    examples = [x.parameters(kind, [logs]) for kind, x in kinds.items()]
    scripts = [slurm.batch_script(logs / "slurm", x, len(sessions)) for x in examples]
    if is_dry := plan.config.slurm.dry_run:
        print(*scripts, sep="\n")
    _check_room([session.plan for session in sessions], kinds)
    if is_dry:
        return {}
    slurm.check(scripts)
    return kinds


def submit(sessions: Sequence[Session], say: Say, root: Path | None = None) -> list[Run]:
    """Queue a job for each session. Several sessions make one array, whose logs go in `root`."""
    plan = sessions[0].plan
    if not (root or plan.config.slurm.dry_run) and (ended := sessions[0].already_ended(say)):
        return [ended]
    if not (kinds := check_submission(sessions, root)):
        return []
    needed = any(not (x.folder and (x.folder / "code").exists()) for x in sessions)
    code = snapshot.find_code() if needed else []
    runs = [_prepare(session, code) for session in sessions]
    logs, ids = (root or runs[0].dir) / "slurm", list[list[str]]()
    try:
        for kind, request in kinds.items():
            work = [functools.partial(node.main, run.dir, kind) for run in runs]
            ids.append(slurm.submit(logs, request.parameters(kind, [x.dir for x in runs]), work))
    except BaseException:
        for job in (job for each in ids for job in each):
            slurm.cancel(job)
        for run in runs:
            write_summary(run.dir, run.summary | {"status": "interrupted"})
        raise
    for note in plan.notes:
        say(note)
    for run, own in zip(runs, zip(*ids, strict=True), strict=True):
        jobs.write(run.dir, list(own), logs)
        say(f"Submitted {run.dir} as job {' and '.join(own)}.")
    where = shlex.quote(str(root or runs[0].dir))
    follow = " --follow" if root else f", or asyncrl logs {where} --follow"
    say(f"To follow it: asyncrl status {where}{follow}")
    return runs


def _check_room(plans: Sequence[Plan], kinds: dict[str, Request]) -> None:
    """A dry run first shows the plan of the trial that needs the most memory."""
    partitions = {kind: slurm.partition_of(x.settings) for kind, x in kinds.items()}
    trials = [
        (plan, [(request, partitions[kind]) for kind, request in requests_of(plan).items()])
        for plan in plans
    ]
    if plans[0].config.slurm.dry_run:
        largest = max(trials, key=lambda x: max(y.usual_bytes for y in nodes_of(x[0])))
        print(dry_run.describe(*largest), flush=True)
    for plan, requests in trials:
        for request, partition in requests:
            check_fits(plan, request, partition)


def _check_importable(values: object) -> None:
    for path, value in leaves(values):
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, dict):
                _check_importable(text)
            named = path.endswith(("'_target_']", "'factory']", "'encoder']"))
            if named and isinstance(text, str) and (text.startswith("__main__") or "<" in text):
                raise ConfigError(
                    f"{text} is defined in a script, a notebook or a function, so a SLURM job "
                    "could not import it. Move it to a module."
                )


def _prepare(session: Session, code: list[list[Path]]) -> Run:
    plan = session.plan
    folder = session.folder or new_folder(plan.config.run.dir, plan.name)
    plan.values["run"]["dir"] = str(folder)
    with locked(folder):
        if session.folder:
            steps = session.rewind()[0].env_steps
            if session.saved and steps not in Checkpoints(folder).by_step():
                # The job goes on from the latest, and the chosen one may be `best` or a file.
                Checkpoints(folder).save(session.saved, plan.config.checkpoint.keep)
        if not session.folder or Run(folder).pulled_id:
            session.track(folder)
        progress = Progress(**session.saved.get("progress", {}))
        write_summary(folder, summarise(folder, plan, "running", progress))
        write_config(folder, plan.values)
        if not (folder / "code").exists():
            snapshot.save_code(code, folder / "code")
    return Run(folder)

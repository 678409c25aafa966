"""`--multirun`: a run for each combination of values, side by side or as a job array."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from asyncrl.cluster.submission import check_submission
from asyncrl.config.compose import Composer
from asyncrl.config.overrides import Override
from asyncrl.config.plan import Plan
from asyncrl.errors import ConfigError
from asyncrl.experiments import journal
from asyncrl.experiments.earlier import EarlierTrials
from asyncrl.experiments.executor import Executor
from asyncrl.experiments.journal import Entry
from asyncrl.experiments.sweep_folder import Watcher, choose_root, keep_varied, open_sweep
from asyncrl.experiments.trial import Train, Trial
from asyncrl.runs import jobs
from asyncrl.runs.files import absolute
from asyncrl.runs.secrets import hide
from asyncrl.training.session import Session


def run_sweep(
    composer: Composer,
    grid: Sequence[Sequence[Override]],
    watcher: Watcher,
    at_once: int | None,
    train_here: Train,
    keep_finished: bool = False,
) -> None:
    """Every trial is checked before the first starts, and one that fails does not stop the rest.

    In a folder that the sweep has used before, only the unfinished trials run. `train_here` trains
    in this process, and is used for `launcher=inline`.
    """
    composed = [composer.compose_job(each, number) for number, each in enumerate(grid)]
    if any(each.environment != composed[0].environment for each in composed):
        raise ConfigError(
            "hydra.job.env_set differs between the trials, which share their processes. "
            "Give it one value, or use hydra/launcher=joblib."
        )
    os.environ.update(composed[0].environment)
    sessions = [Session.new(each.values) for each in composed]
    plans = [session.plan for session in sessions]
    on_slurm = any(plan.config.launcher == "slurm" for plan in plans)
    if on_slurm and at_once:
        raise ConfigError("--jobs is for this machine. For an array, set slurm.max_parallel.")
    if on_slurm and len({(x.config.run.dir, x.config.launcher) for x in plans}) > 1:
        raise ConfigError("The trials of an array need launcher=slurm and one run.dir for all.")
    root, folders = _choose_folders(plans, [each.subfolder for each in composed], on_slurm)
    if root:
        journal.check_root(root, "train")
    trials = [Trial(folder, plan.values) for folder, plan in zip(folders, plans, strict=True)]
    earlier = EarlierTrials(keep_finished)
    for trial, session in zip(trials, sessions, strict=True):
        trial.check_folder(session, earlier)
        session.plan.config.run.dir = None  # Each trial's folder has just been checked.
    if on_slurm and not check_submission(sessions, root):
        return

    with open_sweep(root, "train") as sweep:
        by_dir = {os.path.relpath(trial.folder, sweep.root): trial for trial in trials}
        given = [{override.key: override.value for override in each} for each in grid]
        sweep.journal.trials = [
            Entry(name, hide(varied), trial.steps)
            for (name, trial), varied in zip(by_dir.items(), keep_varied(given), strict=True)
        ]
        sweep.save()
        unfinished = [x for x in sweep.journal.trials if sweep.summary(x).status != "finished"]
        due = [entry for entry in unfinished if not jobs.live(by_dir[entry.dir].folder)]
        watcher.say(_opening(root, len(trials), len(due), len(unfinished) - len(due)))
        if not due:
            return watcher.finish(sweep)
        executor = Executor(sweep, plans, watcher, at_once, len(due), train_here=train_here)
        with executor.open():
            executor.run(due, lambda entry: by_dir[entry.dir])
    sweep.raise_if_any_failed()


def _choose_folders(
    plans: list[Plan], subfolders: list[str], on_slurm: bool
) -> tuple[Path | None, list[Path]]:
    """The sweep's folder and each trial's. If `run.dir` varies, the sweep has no folder."""
    wanted = [plan.config.run.dir for plan in plans]
    if None not in wanted and len(set(wanted)) == len(wanted) and not on_slurm:
        return None, [absolute(str(x)) for x in wanted]
    roots = {x: choose_root(plans[wanted.index(x)], "sweep") for x in set(wanted)}
    folders = [roots[x] / name for x, name in zip(wanted, subfolders, strict=True)]
    for folder in (folder for folder, count in Counter(folders).items() if count > 1):
        raise ConfigError(f"hydra.sweep.subdir gives several trials the folder {folder}. Vary it.")
    return roots[wanted[0]] if len(roots) == 1 else None, folders


def _opening(root: Path | None, trials: int, due: int, live: int) -> str:
    counts = {"finished": trials - due - live, "still live": live}
    earlier = " and ".join(f"{count} {state}" for state, count in counts.items() if count)
    where = f", in {root}" if root else ""
    return f"A sweep of {trials} trials{where}" + (f", has {earlier}." if earlier else ".")

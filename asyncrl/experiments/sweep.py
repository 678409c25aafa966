"""`--multirun`: a run for each combination of values, side by side or as a job array."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from asyncrl.cluster.submission import check_submission, submit
from asyncrl.config.compose import Composed, Composer
from asyncrl.config.overrides import Override
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.experiments import journal
from asyncrl.experiments.board import Board, Watcher
from asyncrl.experiments.earlier import EarlierTrials
from asyncrl.experiments.journal import Entry, Journal
from asyncrl.experiments.scheduler import scheduling
from asyncrl.experiments.trial import Trial
from asyncrl.runs import jobs
from asyncrl.runs.files import absolute
from asyncrl.runs.folder import new_folder
from asyncrl.runs.secrets import hide
from asyncrl.training.session import Session


def run_sweep(
    composer: Composer,
    grid: Sequence[Sequence[Override]],
    watcher: Watcher,
    at_once: int | None,
    start: Callable[[Session], object],
    keep_finished: bool = False,
) -> None:
    """Every trial is checked before the first starts, and one that fails does not stop the rest.

    In a folder that it has used before, it runs only the trials that have not finished.
    `start` trains in this process, which is for `launcher=inline`.
    """
    composed = [composer.compose_job(each, number) for number, each in enumerate(grid)]
    _set_environment(composed)
    sessions = [Session.new(each.values) for each in composed]
    plans = [session.plan for session in sessions]
    on_slurm = any(plan.config.launcher == "slurm" for plan in plans)
    if on_slurm and at_once:
        raise ConfigError("--jobs is for this machine. For an array, set slurm.max_parallel.")
    if on_slurm and len({(x.config.run.dir, x.config.launcher) for x in plans}) > 1:
        raise ConfigError("The trials of an array need launcher=slurm and one run.dir for all.")
    root, folders = _choose_folders(sessions, [each.subfolder for each in composed], on_slurm)
    if root:
        journal.check_root(root, "train")
    trials = [Trial(folder, plan.values) for folder, plan in zip(folders, plans, strict=True)]
    earlier = EarlierTrials(keep_finished)
    for trial, session in zip(trials, sessions, strict=True):
        trial.check_folder(session, earlier)
        session.plan.config.run.dir = None  # Each trial's folder has just been checked.
    if on_slurm and not check_submission(sessions, root):
        return

    with journal.holding(root, "train") if root else contextlib.nullcontext(Journal()) as kept:
        board = Board(root or Path.cwd(), kept)
        kept.trials = [
            Entry(os.path.relpath(x.folder, board.root), hide(varied), x.values["stop"]["steps"])
            for x, varied in zip(trials, _varied(grid), strict=True)
        ]
        pairs = zip(kept.trials, trials, strict=True)
        due = [(x, trial) for x, trial in pairs if board.summary(x).get("status") != "finished"]
        live = {trial.folder for _, trial in due if jobs.live(trial.folder)}
        due = [(entry, trial) for entry, trial in due if trial.folder not in live]
        if root:
            journal.write(root, kept)
        watcher.say(_opening(root, len(trials), len(due), len(live)))
        if not due:
            watcher.finish(board)
        elif on_slurm:
            submit([trial.session() for _, trial in due], watcher.say, root)
        elif at_once is None and all(plan.config.launcher == "inline" for plan in plans):
            _run_in_turn(due, start)
            watcher.finish(board)
        else:
            with scheduling(board, plans, watcher, at_once, len(due), bool(root)) as scheduler:
                scheduler.run(iter(due))
    if failed := [str(board.folder(entry)) for entry in kept.trials if entry.error]:
        raise PartFailed(f"{len(failed)} of {len(trials)} trials failed: {', '.join(failed)}")


def _run_in_turn(due: list[tuple[Entry, Trial]], start: Callable[[Session], object]) -> None:
    for entry, trial in due:
        print(f"Trial {entry.dir}:", *(f"{k}={x}" for k, x in entry.settings.items()), flush=True)
        try:
            start(trial.session())
        except PartFailed as error:
            print(error, flush=True)
            entry.error = str(error).partition("\n")[0]


def _set_environment(composed: list[Composed]) -> None:
    if any(each.environment != composed[0].environment for each in composed):
        raise ConfigError(
            "hydra.job.env_set differs between the trials, which share their processes. "
            "Give it one value, or use hydra/launcher=joblib."
        )
    os.environ.update(composed[0].environment)


def _choose_folders(
    sessions: list[Session], subfolders: list[str], on_slurm: bool
) -> tuple[Path | None, list[Path]]:
    """Within `run.dir`, unless that differs for each trial. Then the sweep has no folder."""
    wanted = [session.plan.config.run.dir for session in sessions]
    if None not in wanted and len(set(wanted)) == len(wanted) and not on_slurm:
        return None, [absolute(str(x)) for x in wanted]
    roots = {x: absolute(x) if x else new_root(sessions[0], "sweep") for x in set(wanted)}
    folders = [roots[x] / name for x, name in zip(wanted, subfolders, strict=True)]
    for folder in (folder for folder, count in Counter(folders).items() if count > 1):
        raise ConfigError(f"hydra.sweep.subdir gives several trials the folder {folder}. Vary it.")
    return roots[wanted[0]] if len(roots) == 1 else None, folders


def new_root(session: Session, label: str) -> Path:
    """A new folder in runs/, which a dry run does not make."""
    if session.plan.config.launcher == "slurm":
        return absolute(time.strftime(f"runs/%Y%m%d-%H%M%S-{label}"))
    return new_folder(None, f"{label}-{session.plan.name}")


def _varied(grid: Sequence[Sequence[Override]]) -> list[dict[str, object]]:
    keys = {x.key for trial in grid for x, first in zip(trial, grid[0], strict=True) if x != first}
    return [{x.key: x.value for x in trial if x.key in keys} for trial in grid]


def _opening(root: Path | None, trials: int, due: int, live: int) -> str:
    counts = {"finished": trials - due - live, "still live": live}
    earlier = " and ".join(f"{count} {state}" for state, count in counts.items() if count)
    where = f", in {root}" if root else ""
    return f"A sweep of {trials} trials{where}" + (f", has {earlier}." if earlier else ".")

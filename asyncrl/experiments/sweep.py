"""`--multirun`: a run for each combination of values, one after another or as a job array."""

import time
from collections.abc import Callable, Sequence

from asyncrl.cluster.submission import submit
from asyncrl.config.compose import Composer
from asyncrl.config.overrides import Override, apply
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.runs import Run, jobs
from asyncrl.runs.files import absolute
from asyncrl.runs.folder import check_unused, new_folder
from asyncrl.training.session import Session

_FREE = "slurm", "faults", "network"
"""The settings that may change when a sweep is submitted again."""


def run_sweep(
    composer: Composer, trials: Sequence[Sequence[Override]], start: Callable[[Session], object]
) -> None:
    """Every trial is checked before the first starts, and one that fails does not stop the rest."""
    sessions = [Session.new(composer.compose(trial)) for trial in trials]
    if any(session.plan.config.launcher == "slurm" for session in sessions):
        return _submit_unfinished(sessions)
    _assign_folders(sessions)
    failures = []
    for number, (trial, session) in enumerate(zip(trials, sessions, strict=True)):
        varied = [f"{o.key}={o.value}" for o in trial if any(o not in other for other in trials)]
        print(f"Trial {number + 1} of {len(trials)}: {' '.join(varied)}", flush=True)
        try:
            start(session)
        except PartFailed as error:
            print(error, flush=True)
            failures.append(str(session.folder))
    if failures:
        raise PartFailed(f"{len(failures)} of {len(trials)} trials failed: {', '.join(failures)}")


def _submit_unfinished(sessions: list[Session]) -> None:
    """The same command can be given again, for the trials that have failed or been stopped."""
    config = sessions[0].plan.config
    if len({(x.plan.config.run.dir, x.plan.config.launcher) for x in sessions}) > 1:
        raise ConfigError("The trials of an array need launcher=slurm and one run.dir for all.")
    root = absolute(config.run.dir or time.strftime("runs/%Y%m%d-%H%M%S-sweep"))
    if not (root / "sweep.json").exists():
        check_unused(root)
    due = []
    for number, session in enumerate(sessions):
        folder = root / str(number)
        session.plan.config.run.dir = session.plan.values["run"]["dir"] = str(folder)
        if not (folder / "config.yaml").exists():
            due.append(session)
            continue
        run, values = Run(folder), session.plan.values
        # Its node has chosen the groups.
        had = apply(run.config, [Override("actors.groups", values["actors"]["groups"])])
        if changed := [k for k, x in had.items() if x != values[k] and k not in _FREE]:
            raise ConfigError(
                f"{folder} has other {changed[0]} settings than trial {number} of this sweep. "
                "Give the same command as before, or choose another run.dir."
            )
        if run.summary["status"] == "finished" or jobs.live(folder):
            print(f"{folder} is {'still live' if jobs.live(folder) else 'finished'}.")
        else:
            due.append(Session.resumed(run, [Override(key, values[key]) for key in _FREE], "last"))
    if due:
        submit(due, print, root)


def _assign_folders(sessions: list[Session]) -> None:
    """Numbered folders within `run.dir`, unless that already differs for each trial."""
    configs = [session.plan.config.run for session in sessions]
    wanted = [config.dir for config in configs]
    for folder in filter(None, wanted):
        check_unused(absolute(folder))
    if None in wanted or len(set(wanted)) < len(wanted):
        roots = {x: new_folder(x, f"sweep-{sessions[0].plan.name}") for x in set(wanted)}
        for number, config in enumerate(configs):
            config.dir = str(roots[config.dir] / str(number))

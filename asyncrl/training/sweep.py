"""`--multirun`: a run for each combination of values, one after another."""

from collections.abc import Callable, Sequence

from asyncrl.errors import PartFailed
from asyncrl.launch.launcher import Launcher
from asyncrl.runs.run import absolute, check_unused, new_folder
from asyncrl.training.compose import Composer
from asyncrl.training.overrides import Override
from asyncrl.training.session import Session
from asyncrl.training.watcher import Watcher


def run_sweep(
    composer: Composer,
    trials: Sequence[Sequence[Override]],
    launcher_for: Callable[[Session], Launcher],
    watcher_for: Callable[[Session], Watcher],
) -> None:
    """Every trial is checked before the first starts, and one that fails does not stop the rest."""
    sessions = [Session.new(composer.compose(trial)) for trial in trials]
    _assign_folders(sessions)
    failures = []
    for number, (trial, session) in enumerate(zip(trials, sessions, strict=True)):
        varied = [f"{o.key}={o.value}" for o in trial if any(o not in other for other in trials)]
        watcher = watcher_for(session)
        watcher.say(f"Trial {number + 1} of {len(trials)}: {' '.join(varied)}")
        try:
            session.run(launcher_for(session), watcher)
        except PartFailed as error:
            watcher.say(str(error))
            failures.append(str(session.folder))
    if failures:
        raise PartFailed(f"{len(failures)} of {len(trials)} trials failed: {', '.join(failures)}")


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

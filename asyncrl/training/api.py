"""`train`, `resume` and `record`."""

import contextlib
import os
from typing import Any

from asyncrl import settings
from asyncrl.launch.program import open_launcher
from asyncrl.runs import Run
from asyncrl.training.compose import Composer
from asyncrl.training.evaluation import Evaluation
from asyncrl.training.overrides import Override, from_values
from asyncrl.training.recording import RAW, record_with
from asyncrl.training.session import Session
from asyncrl.training.submission import submit
from asyncrl.training.trust import using
from asyncrl.training.watcher import Watcher

Folder = str | os.PathLike[str]


def train(
    algo: Any = None,
    /,
    *,
    config_dir: Folder | None = None,
    config_name: str | None = None,
    quiet: bool = False,
    **overrides: Any,
) -> Run:
    """Train a new run. The settings are those of the command line, as nested dicts.

        train("ppo", env="cartpole", algo={"lr": 1e-3}, stop={"steps": 100_000})
        train(MyAlgorithm, env=MyEnv, loop=MyLoop, services={"novelty": Novelty})

    Raises `ConfigError` before any work, `PartFailed` if a part raises or dies, and
    `KeyboardInterrupt` once Ctrl-C has saved the run. With `launcher="slurm"` it returns as soon
    as the job is queued.
    """
    changes = changes_of({"algo": algo} if algo else {}) + changes_of(overrides)
    values = Composer(config_dir, config_name).compose(changes)
    return start(Session.new(values), quiet)


def resume(
    run: Folder,
    /,
    *,
    checkpoint: str | int = "last",
    quiet: bool = False,
    trust: bool = False,
    **overrides: Any,
) -> Run:
    """Go on with a run in its own folder, as in `resume(run, stop={"steps": 200_000})`."""
    with using(run := Run(run), trust):
        return start(Session.resumed(run, changes_of(overrides), checkpoint), quiet)


def record(
    run: Folder,
    dataset: str,
    /,
    episodes: int = 10,
    *,
    checkpoint: str | int = "last",
    deterministic: bool = True,
    trust: bool = False,
    **overrides: Any,
) -> dict[str, Any]:
    """As `evaluate`, and save the episodes as the Minari dataset with that id, in `folder`."""
    changes = changes_of({"eval": {"episodes": episodes, "deterministic": deterministic}})
    with using(run := Run(run), trust):
        evaluation = Evaluation(run, checkpoint, changes + changes_of(overrides) + RAW)
        return record_with(evaluation, dataset)


def changes_of(overrides: dict[str, Any]) -> list[Override]:
    return from_values(settings.plain(overrides))


def start(session: Session, quiet: bool) -> Any:
    name = session.plan.config.launcher
    if name == "slurm":
        runs = submit([session], Watcher(quiet).say)
        return runs[0] if runs else None
    with contextlib.closing(open_launcher(name, ["asyncrl.training.wiring"])) as launcher:
        return session.run(launcher, Watcher(quiet))

"""`train`, `resume` and `evaluate`."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from asyncrl import seeds, settings
from asyncrl.launch.launcher import Job
from asyncrl.launch.program import open_launcher
from asyncrl.loops.video import check_can_write
from asyncrl.runs import Run, checkpoints
from asyncrl.runs.run import absolute
from asyncrl.training.compose import Composer, replace_env
from asyncrl.training.overrides import Override, apply, from_values
from asyncrl.training.plan import make_plan
from asyncrl.training.session import Session
from asyncrl.training.watcher import Watcher
from asyncrl.training.wiring import EVALUATION, evaluation_parts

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
    `KeyboardInterrupt` once Ctrl-C has saved the run.
    """
    changes = _changes({"algo": algo} if algo else {}) + _changes(overrides)
    values = Composer(config_dir, config_name).compose(changes)
    return _run(Session.new(values), quiet)


def resume(
    run: Folder, /, *, checkpoint: str | int = "last", quiet: bool = False, **overrides: Any
) -> Run:
    """Go on with a run in its own folder, as in `resume(run, stop={"steps": 200_000})`."""
    return _run(Session.resumed(Run(run), _changes(overrides), checkpoint), quiet)


def evaluate(
    run: Folder,
    /,
    episodes: int = 10,
    *,
    checkpoint: str | int = "last",
    deterministic: bool = True,
    video: Folder | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Play whole episodes with the run's Loop and services, and give the env's own returns.

    The result has `episodes`, `return_mean`, `return_std`, `returns` and more. `checkpoint` is
    `last`, `best`, a number of env steps or a file. `video` is a file for the first episode.
    """
    changes = _changes({"eval": {"episodes": episodes, "deterministic": deterministic}})
    return evaluate_with(Run(run), checkpoint, changes + _changes(overrides), video)


def evaluate_with(
    run: Run, choice: str | int, changes: Sequence[Override], video: Folder | None
) -> dict[str, Any]:
    if video is not None:
        check_can_write(absolute(video))
    path = checkpoints.Checkpoints(run.dir).find(choice)
    saved = checkpoints.read(path)
    changes = [*replace_env(list(changes)), Override("launcher", "inline")]
    changes.append(Override("eval.video", video is not None))
    plan = make_plan(apply(run.config, changes), for_training=False)
    plan.check_fits(saved, path)
    with contextlib.closing(open_launcher("inline")) as launcher, seeds.keeping_globals():
        seeds.seed_globals(seeds.derive(plan.config.seed, EVALUATION))
        parts = evaluation_parts(plan, saved, None if video is None else str(absolute(video)))
        result = launcher.run(Job(parts, {EVALUATION}))[EVALUATION]
    return result | {"checkpoint": str(path), "env_steps": saved["progress"]["env_steps"]}


def _changes(overrides: dict[str, Any]) -> list[Override]:
    return from_values(settings.plain(overrides))


def _run(session: Session, quiet: bool) -> Run:
    name = session.plan.config.launcher
    with contextlib.closing(open_launcher(name, ["asyncrl.training.wiring"])) as launcher:
        return session.run(launcher, Watcher(quiet))

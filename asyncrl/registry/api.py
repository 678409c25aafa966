"""`evaluate` and `rerun`, for runs of asyncrl and of a repository's code alike."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.registry import external
from asyncrl.registry.repeat import Repeat
from asyncrl.runs import Run, tracking
from asyncrl.training.api import Folder, changes_of, start
from asyncrl.training.evaluation import Evaluation
from asyncrl.training.overrides import Override
from asyncrl.training.trust import using


def evaluate(
    run: Folder,
    /,
    episodes: int = 10,
    *,
    checkpoint: str | int = "last",
    deterministic: bool = True,
    video: Folder | None = None,
    trust: bool = False,
    **overrides: Any,
) -> dict[str, Any]:
    """Play whole episodes with the run's Loop and services, and give the env's own returns.

    The result has `episodes`, `return_mean`, `return_std`, `returns` and more. `checkpoint` is
    `last`, `best`, a number of env steps or a file. `video` is a file for the first episode.
    The evaluation is itself a run, and is then the last of `Run(run).evaluations`.
    """
    changes = changes_of({"eval": {"episodes": episodes, "deterministic": deterministic}})
    return score(Run(run), checkpoint, changes + changes_of(overrides), video, trust)[0]


def score(
    run: Run,
    checkpoint: str | int,
    changes: Sequence[Override],
    video: str | os.PathLike[str] | None,
    trust: bool,
) -> tuple[dict[str, Any], Path]:
    """The result, and the folder of the tracked evaluation."""
    if tracking.is_external(run):
        if checkpoint != "last":
            raise ConfigError(f"{run.dir} has one saved agent, and no checkpoints to choose from.")
        external.check_run(run, trust)
        return external.evaluate(run, changes, video)
    with using(run, trust):
        evaluation = Evaluation(run, checkpoint, changes, video)
        return evaluation.run(), evaluation.folder


def rerun(run: Folder, /, *, trust: bool = False, quiet: bool = False, **overrides: Any) -> Run:
    """Do a run again with its own config and code, as a new run that is linked to it.

    Unless `quiet`, this prints how the packages and the score differ.
    """
    repeat = Repeat(Run(run), changes_of(overrides), trust, quiet)
    return repeat.do(lambda session: start(session, quiet))

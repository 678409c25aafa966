"""The Python functions `asyncrl.train`, `asyncrl.resume` and `asyncrl.record`."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any
from unittest import mock

from asyncrl.cluster.start import start
from asyncrl.config.compose import Composer
from asyncrl.config.given import changes_in, preset_of
from asyncrl.config.overrides import changes_of
from asyncrl.config.trust import using
from asyncrl.errors import ConfigError
from asyncrl.policy.evaluation import Evaluation
from asyncrl.policy.recording import RAW, record_with
from asyncrl.runs import Run
from asyncrl.runs.files import PathLike
from asyncrl.training.display import Display
from asyncrl.training.session import Session


def train(
    algo: str | type | Mapping[str, object] | None = None,
    /,
    *,
    config_dir: PathLike | None = None,
    config_name: str | None = None,
    quiet: bool = False,
    **overrides: object,
) -> Run:
    """Train a new run. The settings are those of the command line, as nested dicts.

        train("ppo", env="cartpole", algo={"lr": 1e-3}, stop={"steps": 100_000})
        train(MyAlgorithm, env=MyEnv, loop=MyLoop, services={"novelty": Novelty})
        train(cfg, seed=1)  # A whole config, such as the one that your `@hydra.main` is given.

    Raises `ConfigError` before any work, `PartFailed` if a part raises or dies, and
    `KeyboardInterrupt` once Ctrl-C has saved the run. With `launcher="slurm"` it returns as soon
    as the job is queued.
    """
    config: Mapping[str, object] = {"algo": algo}
    by_name = overrides.get("algo", {})
    if isinstance(algo, Mapping) and "_target_" not in algo:
        config = algo
    elif algo is not None and (not isinstance(by_name, Mapping) or "_target_" in by_name):
        raise ConfigError("train got an algorithm by position, and another as algo=. Keep one.")
    chosen = [key for key in ("algo", "env") if not isinstance(overrides.get(key, {}), Mapping)]
    changes = changes_in(config, without=chosen) + changes_of(overrides)
    preset = None if "env" in chosen else preset_of(config)
    job = Composer(config_dir, config_name).compose_job(changes, preset=preset)
    job.block.refuse_job_keys("asyncrl.train")
    if job.block.is_multirun:
        raise ConfigError("hydra.mode=MULTIRUN asks for a sweep. Use `asyncrl train` in a shell.")
    with mock.patch.dict(os.environ, job.environment) if job.environment else nullcontext():
        return start(Session.new(job.values), Display(quiet))


def resume(
    run: PathLike,
    /,
    *,
    checkpoint: str | int = "last",
    quiet: bool = False,
    trust: bool = False,
    **overrides: object,
) -> Run:
    """Go on with a run in its own folder, as in `resume(run, stop={"steps": 200_000})`."""
    with using(run := Run(run), trust):
        return start(Session.resumed(run, changes_of(overrides), checkpoint), Display(quiet))


def record(
    run: PathLike,
    dataset: str,
    /,
    episodes: int = 10,
    *,
    checkpoint: str | int = "last",
    deterministic: bool = True,
    trust: bool = False,
    **overrides: object,
) -> dict[str, Any]:
    """Play episodes as `evaluate` does, and save them as the Minari dataset with that id.

    The result is that of `evaluate`, with the dataset's path as `folder`.
    """
    changes = changes_of({"eval": {"episodes": episodes, "deterministic": deterministic}})
    with using(run := Run(run), trust):
        evaluation = Evaluation(run, checkpoint, changes + changes_of(overrides) + RAW)
        return record_with(evaluation, dataset)

"""Lets Hydra's own launchers, sweepers and callbacks run what asyncrl composes.

A plugin decides when and where each trial runs, so here Hydra takes the executor's place.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra.version
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict

from asyncrl import cpu
from asyncrl.config.compose import Composer
from asyncrl.config.hydra_block import HydraBlock
from asyncrl.config.overrides import Override, apply, first_values, parse, split_hydra
from asyncrl.config.plan import Plan
from asyncrl.errors import ConfigError, PartFailed
from asyncrl.experiments import shares
from asyncrl.experiments.earlier import EarlierTrials
from asyncrl.experiments.hydra_job import Job
from asyncrl.experiments.sweep_folder import SweepFolder, Watcher, choose_root, open_sweep
from asyncrl.experiments.trial import Train, complete, usual_metric
from asyncrl.internals import ConfigLoader, Hydra
from asyncrl.runs.folder import new_folder
from asyncrl.training.session import Session

_DEFAULTS: dict[str, dict[str, object]] = {
    "hydra/sweeper/optuna": {"direction": "maximize", "max_failure_rate": 1.0},
    "hydra/sweeper/sampler/tpe": {"seed": 0},
    "hydra/sweeper/sampler/random": {"seed": 0},
}
"""With its own defaults, the Optuna plugin would look for the lowest return, stop at the first
failed trial, and draw other trials when a sweep goes on."""

_SECONDS_PER_LOOK = 1.0


def set_plugin_defaults() -> None:
    """This changes Hydra for the whole process, so only the command line calls it."""
    Plugins.instance()
    store = ConfigStore.instance()
    for path, values in _DEFAULTS.items() if "optuna.yaml" in store.list("hydra/sweeper") else ():
        found, (group, _, name) = store.load(f"{path}.yaml"), path.rpartition("/")
        found.node.update({key: x for key, x in values.items() if key in found.node})
        store.store(name, found.node, group, found.package, found.provider)


class _Loader(ConfigLoader):
    """Gives Hydra the settings of a Composer, beside its own."""

    def __init__(self, composer: Composer, folder: Path | None) -> None:
        super().__init__(composer.search_path)
        self._composer, self._folder = composer, folder

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *_: object, **__: object
    ) -> DictConfig:
        composer, words = self._composer, split_hydra(overrides)[0]
        changes = first_values(words)
        config, job = composer.hydra_config(changes), composer.compose_job(changes, 0)
        with open_dict(config):
            for key in set(config) - {"hydra"}:
                del config[key]
            config.update(complete(job.values))
        own, named = config.hydra, job.block.node["job"]
        own.overrides.task, own.overrides.hydra = words, composer.hydra_words
        own.job.name, own.job.override_dirname = named["name"], named["override_dirname"]
        if self._folder:
            own.run.dir = own.sweep.dir = str(self._folder)
        return config


def hydra_settings(composer: Composer, words: Sequence[str], resolve: bool) -> dict[str, object]:
    """Hydra's own settings, as `--cfg hydra` prints them."""
    config = _Loader(composer, None).load_configuration(None, list(words))
    with open_dict(config.hydra):
        del config.hydra["help"], config.hydra["hydra_help"]
    if resolve:  # References are resolved as they would be for the first trial.
        config.hydra.job.num, config.hydra.runtime.output_dir = 0, "${hydra.run.dir}"
        HydraConfig.instance().set_config(config)
    return {"hydra": OmegaConf.to_container(config.hydra, resolve=resolve, enum_to_str=True)}


def run_single(composer: Composer, words: list[str], start: Train) -> None:
    """Train one run as a job of Hydra's, for its callbacks, its logging or `hydra.job.chdir`."""
    job = composer.compose_job(parse(words)[0])
    os.environ.update(job.environment)
    plan = Session.new(job.values).plan
    folder = new_folder(plan.config.run.dir, plan.name)
    values = apply(plan.values, [Override("run.dir", str(folder))])
    with _as_hydra_app(composer, folder) as app:
        app.run(None, lambda _: start(Session.new(values)), words)


def run_multirun(
    composer: Composer,
    words: list[str],
    watcher: Watcher,
    metric: str | None,
    keep_finished: bool = False,
) -> None:
    block = composer.block(first_values(words))
    plans = _check_trials(composer, block.with_params(words), block)
    root = choose_root(plans[0], "sweep")
    at_once = block.node["launcher"].get("n_jobs") or 1
    at_once = at_once if at_once > 0 else max(cpu.cores() + 1 + at_once, 1)  # As joblib counts.
    metric = (metric or usual_metric(plans[0])) if block.has_sweeper else None
    gpus = [shares.gpu_environment(plans, slot, at_once) for slot in range(at_once)]
    job = Job(composer, root, gpus, metric, EarlierTrials(keep_finished))
    with open_sweep(root, "train") as sweep:
        sweep.journal.trials = []  # The sweeper decides the trials as it goes.
        sweep.save()
        try:
            with _watching(sweep, watcher), _as_hydra_app(composer, root) as app:
                app.multirun(None, job, words)
        except PartFailed:
            sweep.raise_if_any_failed()
            raise
        except ValueError as error:
            if isinstance(error, ConfigError) or not block.has_sweeper:
                raise
            raise PartFailed(f"The sweeper has no result. {error} Its log is above.") from None
    sweep.raise_if_any_failed()


def _check_trials(composer: Composer, words: list[str], block: HydraBlock) -> list[Plan]:
    """Plan every trial of a grid. Of a sweeper's trials, only one can be planned ahead."""
    grid = [first_values(words)] if block.has_sweeper else parse(words, True)
    jobs = [composer.compose_job(each, number) for number, each in enumerate(grid)]
    os.environ.update(jobs[0].environment)
    plans = [Session.new(job.values).plan for job in jobs]
    cause = (block.plugins + block.job_keys)[0]
    if any(plan.config.launcher == "slurm" for plan in plans):
        raise ConfigError(
            f"With {cause}, Hydra launches the trials, so launcher=slurm cannot. Remove one of "
            "them, or use hydra/launcher=submitit_slurm."
        )
    if len({plan.config.run.dir for plan in plans}) > 1:
        raise ConfigError(
            f"With {cause}, the trials need one run.dir. Name each with hydra.sweep.subdir."
        )
    return plans


@contextlib.contextmanager
def _as_hydra_app(composer: Composer, folder: Path) -> Iterator[Any]:
    hydra.version.setbase("1.3")
    try:
        yield Hydra("asyncrl", _Loader(composer, folder))
    except HydraException as error:
        raise ConfigError(" ".join(str(error).split())) from None


@contextlib.contextmanager
def _watching(sweep: SweepFolder, watcher: Watcher) -> Iterator[None]:
    """A launcher returns only once its trials have ended, so another thread shows them."""
    over = threading.Event()

    def watch() -> None:
        while not over.wait(_SECONDS_PER_LOOK):
            watcher.show(sweep)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        watcher.finish(sweep)

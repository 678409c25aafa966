"""What `auto` means for the device, threads, compiling and repeating. No clock has a say in it."""

import math
from typing import NamedTuple

import torch

from asyncrl.compute import devices
from asyncrl.config.schema import Config
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError
from asyncrl.learners import LanguageLearner, Learner, OffPolicyLearner, OnPolicyLearner
from asyncrl.loops import VectorLoop

# Below these sizes a model gains less from more threads, or from a GPU, than their hand-offs cost.
_PARAMETERS_FOR_THREADS = 100_000
_PARAMETERS_FOR_GPU = 500_000
_WORK_PER_THREAD = 25_000_000
"""Parameters times the rows of an optimiser step. Images and text take far more than that."""

# About so many calls save the time that compiling takes.
_UPDATES_TO_REPAY = 20_000
_FORWARD_PASSES_TO_REPAY = 200_000
_SECONDS_TO_REPAY = 300


class Compiling(NamedTuple):
    from_update: int | None
    """When the train step is compiled. None is never."""
    acting: bool


def choose_device(wanted: str, parameters: int, learners: int, allotted: bool = False) -> str:
    """`allotted` says that the run's job has asked for GPUs."""
    if wanted == "auto":
        worthwhile = allotted or parameters > _PARAMETERS_FOR_GPU
        return "cuda" if worthwhile and devices.count_of("cuda") >= learners else "cpu"
    if wanted == "cpu":
        return wanted
    kind, _, index = wanted.partition(":")
    if not (found := devices.count_of(kind)):
        raise ConfigError(
            f"device={wanted} needs a GPU, but torch {torch.__version__} finds none. "
            "Use device=cpu."
        )
    if index and int(index) >= found:
        raise ConfigError(f"device={wanted} does not exist: the last GPU is {kind}:{found - 1}.")
    if found < learners:
        raise ConfigError(f"learners.count={learners} needs a GPU for each, but there are {found}.")
    return wanted


def choose_precision(wanted: str, device: str, language: bool) -> str:
    large = language and device != "cpu" and wanted == "auto"
    return "bf16" if large else devices.resolve_precision(wanted, device)


def choose_threads(algo: Learner.Config, heavy: bool, parameters: int, most: int) -> int:
    """A `heavy` model reads images or text."""
    if parameters <= _PARAMETERS_FOR_THREADS:
        return 1
    work = parameters * min(algo.batch_size, getattr(algo, "minibatch_size", algo.batch_size))
    return most if heavy else max(min(work // _WORK_PER_THREAD, most), 1)


def choose_compiling(config: Config, envs_per_pass: int) -> Compiling:
    """`envs_per_pass` is about how many env steps the run takes for one part's forward pass."""
    stop = config.stop
    if config.compile != "auto":
        return Compiling(0 if config.compile else None, config.compile)
    if isinstance(config.algo, LanguageLearner.Config):
        return Compiling(None, False)
    if config.launcher == "inline" or (stop.seconds or math.inf) < _SECONDS_TO_REPAY:
        return Compiling(None, False)  # Inline is for debuggers, which cannot enter a graph.
    steps = stop.steps or math.inf
    if steps * _updates_per_step(config.algo) < _UPDATES_TO_REPAY:
        return Compiling(None, False)
    if stop.score is not None:  # It may end at any time, so it first has to last.
        return Compiling(_UPDATES_TO_REPAY, False)
    return Compiling(0, steps / envs_per_pass >= _FORWARD_PASSES_TO_REPAY)


def objection_to_repeating(config: Config, source: EnvSource) -> str | None:
    """Why the run is not repeatable. Such a run waits for its slowest env, and has fixed actors."""
    if config.repeatable is True and config.network.listen:
        raise ConfigError(
            "repeatable=true fixes which envs fill each batch, so no machine can join. Remove it "
            "or network.listen."
        )
    if config.repeatable != "auto":
        return None if config.repeatable else "repeatable=false"
    slurm = config.launcher == "slurm" and (config.slurm.nodes > 1 or config.slurm.actor_partition)
    reasons = {
        "its replies are batched as they come": source.text,
        "its envs are async": source.is_async,
        "its envs are threaded": config.env.threads,
        "machines can join it": config.network.listen or slurm,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def objection_to_tensors(algorithm: type[Learner], config: Config) -> str | None:
    """Why an env of tensors cannot be stepped by the learner itself."""
    reasons = {
        "the algorithm's replay": not issubclass(algorithm, OnPolicyLearner),
        "loop": config.loop and config.loop.cls is not VectorLoop,
        "env.life_terminal": config.env.life_terminal,
        "actors.processes": config.actors.processes > 1,
        "learners.count": config.learners.count > 1,
        "network.listen": config.network.listen,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def choose_block(images: bool, parameters: int) -> int:
    """The most rows of a repeatable pass. Padding costs a large model more than passes do."""
    return 16 if images or parameters > _PARAMETERS_FOR_THREADS else 64


def _updates_per_step(algo: Learner.Config) -> float:
    if isinstance(algo, OffPolicyLearner.Config):
        return algo.updates_per_step
    if isinstance(algo, OnPolicyLearner.Config):
        return algo.epochs / min(algo.minibatch_size, algo.batch_size)
    return 1 / algo.batch_size

"""Decides each `auto` setting for the planner. No clock has a say, so that runs repeat."""

import math
from typing import NamedTuple

import torch

from asyncrl import cpu
from asyncrl.compute import devices
from asyncrl.compute.precision import resolve_precision
from asyncrl.config.plan import Compiling
from asyncrl.config.schema import Config
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError
from asyncrl.learners import LanguageLearner, Learner, OffPolicyLearner, OnPolicyLearner

# Below these sizes a model gains less from more threads, or from a GPU, than their hand-offs cost.
_PARAMETERS_FOR_THREADS = 100_000
_PARAMETERS_FOR_GPU = 500_000
_WORK_PER_THREAD = 25_000_000
"""Parameters times the rows of an optimiser step. Images and text take far more than that."""
_WORK_FOR_A_SERVER = 20_000_000
"""Parameters times the rows of a forward pass. A CPU does less in the time of a round trip."""
_UPDATES_FOR_IDLE_ACTORS = 0.5
_THREADS_BESIDE_A_GPU = 4
"""Beside a GPU, the learner's threads only copy batches."""


class _Repayment(NamedTuple):
    """About so many calls, or so long a run, save the time that compiling takes."""

    updates: int
    forward_passes: int
    seconds: int


_ON_A_CPU = _Repayment(updates=20_000, forward_passes=200_000, seconds=300)
_ON_A_GPU = _Repayment(updates=5_000, forward_passes=20_000, seconds=90)
"""On a GPU, launching kernels one by one is nearly the whole cost of an eager step."""


class Size(NamedTuple):
    """The size of the largest of a run's models, which most choices go by."""

    parameters: int
    images: bool
    text: bool

    def work(self, algo: Learner.Config) -> float:
        """The work of an optimiser step. Images and text count as more than any number."""
        rows = min(algo.batch_size, getattr(algo, "minibatch_size", algo.batch_size))
        if self.parameters <= _PARAMETERS_FOR_THREADS:
            return 0
        return math.inf if self.images or self.text else self.parameters * rows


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


def expect_device(wanted: str, allotted: bool) -> str:
    """The device that a SLURM job should get, for a plan that is made before it is submitted."""
    if wanted == "auto":
        return "cuda" if allotted else "cpu"
    return wanted


def choose_precision(config: Config, device: str, size: Size) -> str:
    if size.text and device != "cpu" and config.precision == "auto":
        return "bf16"
    large = not size.text and size.work(config.algo) >= _WORK_PER_THREAD
    return resolve_precision(config.precision, device, large)


def choose_inference(config: Config, device: str, size: Size) -> str:
    if size.text:
        return "server"
    if config.inference != "auto":
        return config.inference
    large = size.images or size.parameters * config.actors.loops >= _WORK_FOR_A_SERVER
    return "server" if (device != "cpu" and large) or config.model_servers > 1 else "local"


def choose_threads(
    config: Config, device: str, precision: str, size: Size, *, learners: int, acts: bool
) -> int:
    """The threads of each learner. They change rounding, so the layout has no say in them.

    Threads that share cores with the actors keep waiting for each other. Only operations as long
    as a float32 convolution's make up for that: in bf16, its threads spin whatever they are told.
    """
    cores = cpu.cores()
    if size.text:  # With any lag, the model server is as busy, and at the same time.
        cores //= 2 if acts and config.algo.max_lag else 1
    elif acts and not (size.images and precision == "float32"):
        # Making images and acting on them is about a third of the work.
        cores -= max(cores // 3 if size.images else 0, 1)
    most = cores // learners if device == "cpu" else min(cores // learners, _THREADS_BESIDE_A_GPU)
    return max(int(min(size.work(config.algo) / _WORK_PER_THREAD, most)), 1)


def choose_branches(config: Config, device: str, size: Size, threads: int) -> bool:
    """Whether a learner that has left the actors its second core borrows it for a branch.

    Actors leave most of that core idle if they have to wait for an update at nearly every step.
    """
    algo, learners = config.algo, config.learners
    if device != "cpu" or learners.threads or learners.count > 1 or size.images:
        return False
    held_back = threads < min(size.work(algo) // _WORK_PER_THREAD, cpu.cores())
    ratio = algo.updates_per_step if isinstance(algo, OffPolicyLearner.Config) else None
    return threads == 1 and held_back and (ratio or 0) >= _UPDATES_FOR_IDLE_ACTORS


def choose_spread(loops: int, spare_cores: int) -> int:
    """Among how many processes an actor's Loops are shared, equally."""
    return max(n for n in range(1, max(min(loops, spare_cores), 1) + 1) if not loops % n)


def choose_compiling(
    config: Config, size: Size, envs_per_pass: int, trains_on_gpu: bool, acts_on_gpu: bool
) -> Compiling:
    """`envs_per_pass` is about how many env steps the run takes for one part's forward pass."""
    stop, never = config.stop, Compiling(None, False)
    if config.compile != "auto":
        return Compiling(0, True) if config.compile else never
    if isinstance(config.algo, LanguageLearner.Config):
        return never
    if config.launcher == "inline":  # It is for debuggers, which cannot enter a graph.
        return never
    training, acting = (_ON_A_GPU if x else _ON_A_CPU for x in (trains_on_gpu, acts_on_gpu))
    steps, seconds = stop.steps or math.inf, stop.seconds or math.inf
    if steps * updates_per_step(config.algo) < training.updates or seconds < training.seconds:
        return never
    if stop.score is not None:  # It may end at any time, so it first has to last.
        return Compiling(training.updates, acts_on_gpu)
    gains = acts_on_gpu or not size.images  # A CPU's pass is nearly all convolutions.
    return Compiling(0, gains and steps / envs_per_pass >= acting.forward_passes)


def objection_to_repeating(config: Config, source: EnvSource) -> str | None:
    """Why the run is not repeatable. A repeatable one has fixed actors, and waits for every env."""
    if config.repeatable is True and config.network.listen:
        raise ConfigError(
            "repeatable=true fixes which envs fill each batch, so no machine can join. Remove it "
            "or network.listen."
        )
    unpaced = getattr(config.algo, "updates_per_step", 1) is None
    if config.repeatable is True and unpaced:
        raise ConfigError(
            "With algo.updates_per_step=null, the clock decides how many updates a step gets, so "
            "the run cannot repeat. Give a ratio, or remove repeatable=true."
        )
    if config.repeatable != "auto":
        return None if config.repeatable else "repeatable=false"
    slurm = config.launcher == "slurm" and (config.slurm.nodes > 1 or config.slurm.actor_partition)
    reasons = {
        "its replies are batched as they come": source.text,
        "its envs are async": source.is_async,
        "its envs are threaded": config.env.threads,
        "it has no ratio of updates to steps": unpaced,
        "machines can join it": config.network.listen or slurm,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def choose_block(size: Size, acts_on_gpu: bool) -> int:
    """The most rows of a repeatable pass.

    On a CPU, padding costs a large model more than further passes do. On a GPU it is the reverse.
    """
    large = size.images or size.parameters > _PARAMETERS_FOR_THREADS
    if acts_on_gpu:
        return 256 if size.images else 1024
    return 16 if large else 64


def updates_per_step(algo: Learner.Config) -> float:
    """The optimiser steps for each env step."""
    if isinstance(algo, OffPolicyLearner.Config):
        return algo.updates_per_step or 1  # With no ratio, nothing is known beforehand.
    if isinstance(algo, OnPolicyLearner.Config):
        return algo.epochs / min(algo.minibatch_size, algo.batch_size)
    return 1 / algo.batch_size

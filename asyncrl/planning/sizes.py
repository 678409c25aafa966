"""Refuses sizes that cannot fit in a machine. Each need is the least that the run could take."""

import resource
from itertools import pairwise

from asyncrl import cpu
from asyncrl.compute import devices
from asyncrl.config.plan import Plan
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.replay import memory

_FLOAT_BYTES = 4
_COPIES_IN_TRAINING = 4
"""The weights, their gradients, and Adam's two moments."""
_PROCESS_BYTES = 16_000_000
"""What a part takes beside the pages that it shares with the forkserver."""
_LOOP_BYTES = 4_000
"""An env with its Loop, Agent and task."""
_FILES_PER_PROCESS, _OTHER_FILES = 2, 12
"""The supervisor holds each part's control socket and its output."""
_LEARNERS_PER_CORE, _THREADS_PER_CORE = 16, 256
"""Learners, and the threads of one, wait for each other at each step, so far more only stall."""


def check_model_fits(config: Config, trained_here: bool) -> None:
    """From the settings alone, because building such a model takes minutes or ends the process."""
    model = config.model
    if model.encoder or model.pretrained:
        return
    critics = getattr(config.algo, "critics", 0)
    weights = (1 + critics) * sum(a * b for a, b in pairwise([1, *model.hidden, 1]))
    what = f"model.hidden={_typed(model.hidden)}"
    if critics:
        what += f" with algo.critics={critics}"
    kind = "cuda" if config.device == "auto" else devices.kind_of(config.device)
    if trained_here and not model.freeze and (kind == "cpu" or not devices.count_of(kind)):
        weights *= _COPIES_IN_TRAINING * _on_this_node(config, config.learners.count)
        if config.learners.count > 1:
            what += f" in learners.count={config.learners.count}"
    _check_memory(what, weights * _FLOAT_BYTES, memory.total(), "Use narrower layers.")


def check_processes(plan: Plan) -> None:
    """Those that this machine would start."""
    config = plan.config
    _check_cores("learners.count", plan.learners_per_node, _LEARNERS_PER_CORE)
    _check_cores("learners.threads", plan.threads, _THREADS_PER_CORE)
    if config.launcher == "inline":
        return
    counts = {"learners.count": config.learners.count}
    if plan.has_actors and not plan.actors_apart:
        counts["actors.processes"] = config.actors.processes
    if plan.has_actors and plan.inference == "server":
        counts["model_servers"] = config.model_servers
    key, processes = (
        max(counts, key=counts.__getitem__),
        _on_this_node(config, sum(counts.values())),
    )
    what, fix = f"{key}={counts[key]}", "Lower it."
    if key == "actors.processes":
        fix = "Lower it, and raise actors.loops for as many envs."
    _check_memory(what, processes * _PROCESS_BYTES, memory.total(), fix)
    files = processes * _FILES_PER_PROCESS + _OTHER_FILES
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit != resource.RLIM_INFINITY and files > limit:
        raise ConfigError(
            f"{what} needs at least {files:,} open files, but the limit is {limit:,}. {fix} "
            f"Or raise the limit first: ulimit -n {2 * files}"
        )


def check_arrays(plan: Plan, limit: int) -> None:
    """The fragments that the envs fill, and the activations of one optimiser step."""
    config, algo, step_bytes = plan.config, plan.config.algo, plan.step_bytes
    if plan.has_actors and not plan.actors_apart:
        each = plan.spec.rollout * step_bytes + _LOOP_BYTES // plan.width
        _check_memory(
            f"actors.loops={config.actors.loops} in actors.processes={config.actors.processes}, "
            f"with algo.rollout={plan.spec.rollout},",
            _on_this_node(config, plan.env_count) * each,
            limit,
            "Lower one of them.",
        )
    if plan.device == "cpu" and not config.model.encoder:
        key = "minibatch_size" if hasattr(algo, "minibatch_size") else "batch_size"
        rows = _on_this_node(config, min(getattr(algo, key), algo.batch_size))
        _check_memory(
            f"algo.{key}={getattr(algo, key)} with model.hidden={_typed(config.model.hidden)}",
            rows * (step_bytes + sum(config.model.hidden) * _FLOAT_BYTES),
            limit,
            "Lower one of them.",
        )


def _check_cores(key: str, count: int, per_core: int) -> None:
    if count > per_core * (cores := cpu.cores()):
        raise ConfigError(
            f"{key} puts {count:,} on this machine, which needs at least "
            f"{-(-count // per_core):,} cores, but it has {cores}. Lower it."
        )


def _check_memory(what: str, needed: int, limit: int, fix: str) -> None:
    if needed > limit:
        raise ConfigError(
            f"{what} needs at least {needed / 1e9:,.1f} GB, but there are {limit / 1e9:,.1f} GB "
            f"of memory. {fix}"
        )


def _on_this_node(config: Config, count: int) -> int:
    return -(-count // (config.slurm.nodes if config.launcher == "slurm" else 1))


def _typed(widths: list[int]) -> str:
    return str(widths).replace(" ", "")

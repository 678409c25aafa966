"""Refuses sizes that cannot fit in a machine. Each need is the least that the run could take."""

import resource
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

from torch import Tensor, nn

from asyncrl import cpu
from asyncrl.compute import devices
from asyncrl.config.plan import Plan, WeightBytes
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.launch import slurm
from asyncrl.planning.footprint import FLOAT_BYTES, Cause, Node, nodes_of, typed
from asyncrl.replay import memory

_COPIES_IN_TRAINING = 4
"""The weights, their gradients, and Adam's two moments."""
_FILES_PER_PROCESS, _OTHER_FILES = 2, 12
"""The supervisor holds each part's control socket and its output."""
_LEARNERS_PER_CORE, _THREADS_PER_CORE = 16, 256
"""Learners, and the threads of one, wait for each other at each step, so far more only stall."""


def check_model_fits(config: Config, trained_here: bool) -> None:
    """It goes by the settings, since building such a model takes minutes or ends the process."""
    model = config.model
    if model.encoder or model.pretrained:
        return
    critics = getattr(config.algo, "critics", 0)
    weights = (1 + critics) * sum(a * b for a, b in pairwise([1, *model.hidden, 1]))
    what = f"model.hidden={typed(model.hidden)}"
    if critics:
        what += f" with algo.critics={critics}"
    kind = "cuda" if config.device == "auto" else devices.kind_of(config.device)
    if trained_here and not model.freeze and (kind == "cpu" or not devices.count_of(kind)):
        nodes = config.slurm.nodes if config.launcher == "slurm" else 1
        weights *= _COPIES_IN_TRAINING * -(-config.learners.count // nodes)
        if config.learners.count > 1:
            what += f" in learners.count={config.learners.count}"
    if (needed := weights * FLOAT_BYTES) > (limit := memory.total()):
        raise ConfigError(
            f"{what} needs at least {_gigabytes(needed)}, but there are {_gigabytes(limit)} of "
            "memory. Use narrower layers."
        )


def weight_bytes(model: nn.Module) -> WeightBytes:
    published = _bytes_of(model.state_dict(keep_vars=True).values())
    trained = _bytes_of(x for x in model.parameters() if x.requires_grad)
    return WeightBytes(published, trained, max(_bytes_of(model.parameters()) - published, 0))


def check_this_machine(plan: Plan) -> None:
    """Refuse more threads, memory or processes than the learner's machine has room for."""
    _check_cores("learners.count", plan.learners_per_node, _LEARNERS_PER_CORE)
    _check_cores("learners.threads", plan.threads, _THREADS_PER_CORE)
    node, *others = (x for x in nodes_of(plan) if x.number < plan.nodes)
    check_memory(plan, [node], memory.total())
    if allotted := slurm.allocated_bytes():  # A job has the same on each of its nodes.
        check_memory(plan, others, allotted)
    files = len(node.parts) * _FILES_PER_PROCESS + _OTHER_FILES
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if plan.config.launcher != "inline" and limit != resource.RLIM_INFINITY and files > limit:
        raise ConfigError(
            f"The parts ({node.list_parts()}) need at least {files:,} open files, but the limit "
            f"is {limit:,}. Lower actors.processes, and raise actors.loops for as many envs. "
            f"Or raise the limit first: ulimit -n {2 * files}"
        )


def check_memory(plan: Plan, nodes: Sequence[Node], limit: int, advice: str = "") -> None:
    """Refuse the plan if one of these nodes needs over `limit` bytes. `advice` is another fix."""
    for node in nodes:
        needs = _least_by_cause(node, limit)
        if needs.total() > limit:
            ((cause, most),) = needs.most_common(1)
            place = f"node {node.number}" if plan.config.launcher == "slurm" else "this machine"
            raise ConfigError(
                f"{cause.what} needs at least {_gigabytes(most)} on {place}. With that, its parts "
                f"({node.list_parts()}) need {_gigabytes(needs.total())}, but there are "
                f"{_gigabytes(limit)} of memory. {cause.fix}{advice}"
            )


def _least_by_cause(node: Node, limit: int) -> Counter[Cause]:
    """A capacity that the node could never hold counts in full, however short the run is."""
    least, capacities = Counter[Cause](), Counter[Cause]()
    for need in node.needs:
        least[need.cause] += need.least
        capacities[need.cause] += need.capacity
    return least | Counter({cause: x for cause, x in capacities.items() if x > limit})


def _bytes_of(tensors: Iterable[object]) -> int:
    """A tensor that has several names counts once."""
    return sum({id(x): x.nbytes for x in tensors if isinstance(x, Tensor)}.values())


def _check_cores(key: str, count: int, per_core: int) -> None:
    if count > per_core * (cores := cpu.cores()):
        raise ConfigError(
            f"{key} puts {count:,} on this machine, which needs at least "
            f"{-(-count // per_core):,} cores, but it has {cores}. Lower it."
        )


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"

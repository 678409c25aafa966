"""What a run's jobs ask SLURM for, and whether their parts can fit in that."""

import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from asyncrl.config.plan import Plan
from asyncrl.errors import ConfigError
from asyncrl.launch import slurm
from asyncrl.launch.slurm_config import SlurmConfig
from asyncrl.planning import sizes
from asyncrl.planning.footprint import Node, nodes_of


class Request(NamedTuple):
    """What one kind of job asks SLURM for."""

    name: str
    cpus: int
    settings: SlurmConfig
    nodes: list[Node]
    """Those of its nodes that have parts."""
    has_only_actors: bool = False

    def parameters(self, kind: str, runs: list[Path]) -> dict[str, object]:
        """If a task dies, all start again in the same job, as long as `lost_node` exits with 0."""
        judge = [sys.executable, "-P", "-m", "asyncrl.cluster.lost_node", kind, *map(str, runs)]
        again = f'srun() {{ until command srun "$@"; do {shlex.join(judge)} || return; done; }}'
        setup = [*self.settings.setup, again]
        return self.settings.parameters(self.name, self.cpus) | {"setup": setup}


def requests_of(plan: Plan) -> dict[str, Request]:
    """The request of the run's job, and of the actors' job if they have their own."""
    settings, nodes = plan.config.slurm, nodes_of(plan)
    own = [node for node in nodes if node.number < plan.nodes]
    requests = {"run": Request(plan.name, settings.cpus or max(x.cpus for x in own), settings, own)}
    if others := nodes[len(own) :]:
        name, cpus = f"{plan.name}-actors", max(node.cpus for node in others)
        requests["actors"] = Request(name, cpus, settings.for_actors(), others, True)
    return requests


def check_fits(plan: Plan, request: Request, partition: slurm.Partition | None) -> None:
    """Refuse a job whose parts cannot fit in what it asks for, or in the partition's nodes."""
    settings = request.settings
    if not request.has_only_actors:
        _check_gpus(plan, request.nodes[0])
    if partition:
        _check_partition(request, partition)
    key = "slurm.actor_options.mem" if request.has_only_actors else "slurm.memory_gb"
    if limit := settings.memory_bytes:
        sizes.check_memory(plan, request.nodes, limit, f" Or ask for more, with {key}.")
    elif partition and all(node.memory_bytes for node in partition.nodes):
        limit = max(node.memory_bytes for node in partition.nodes)
        advice = f" No node of the partition {partition.name} has more."
        sizes.check_memory(plan, request.nodes, limit, advice)


def _check_gpus(plan: Plan, first: Node) -> None:
    """The first node has as many learners as any."""
    gpus, ranks = plan.config.slurm.gpus_per_node, plan.learners_per_node
    if plan.device == "cpu":
        return
    index = plan.device.partition(":")[2]
    if gpus < (needed := max(ranks, int(index or 0) + 1)):
        reason = f"for device={plan.device}" if index else "one for each learner"
        raise ConfigError(
            f"Node 0 ({first.list_parts()}) needs {counted(needed, 'GPU')}, {reason}, but the job "
            f"asks for {gpus} on each node. Set slurm.gpus={needed}."
        )


def _check_partition(request: Request, partition: slurm.Partition) -> None:
    """A job asks for the same on each of its nodes, so that many nodes must have it."""
    settings, fullest = request.settings, max(request.nodes, key=lambda node: node.cpus)
    prefix = "slurm.actor_" if request.has_only_actors else "slurm."
    if (count := settings.nodes) > len(partition.nodes):
        raise ConfigError(
            f"{prefix}nodes={count}, but the partition {partition.name} has "
            f"{counted(len(partition.nodes), 'node')}. Lower it, or set another {prefix}partition."
        )
    cpus, memory, gpus = (sorted(x)[-count] for x in zip(*partition.nodes, strict=True))
    has = f"but the partition {partition.name} can give"
    each = "on a node" if count == 1 else f"on each of {count} nodes"
    if request.cpus > cpus:
        fix = f"Lower actors.processes, or raise {prefix}nodes."
        if not request.has_only_actors:
            fix = f"Set slurm.cpus={cpus}, so that the parts share those CPUs."
            fix += "" if settings.cpus else " Or lower actors.processes, or raise slurm.nodes."
        raise ConfigError(
            f"The job asks for {request.cpus:,} CPUs for node {fullest.number} "
            f"({fullest.list_parts()}), {has} {cpus:,} {each}. {fix}"
        )
    if settings.gpus_per_node > gpus:
        raise ConfigError(
            f"The job asks for {counted(settings.gpus_per_node, 'GPU')} for node "
            f"{request.nodes[0].number} ({request.nodes[0].list_parts()}), {has} {gpus} {each}. "
            f"Ask for fewer, or set another {prefix}partition."
        )
    if memory and (asked := settings.memory_bytes or 0) > memory:
        raise ConfigError(
            f"The job asks for {asked >> 20:,} MiB of memory, {has} {memory >> 20:,} {each}. "
            f"Ask for less, or set another {prefix}partition."
        )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

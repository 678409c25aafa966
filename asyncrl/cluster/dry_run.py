"""The plan that `slurm.dry_run` prints: each node's parts, their memory, and its traffic."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from asyncrl.cluster.resources import Request, counted
from asyncrl.config.plan import Plan
from asyncrl.launch.slurm import Partition
from asyncrl.planning.footprint import Footprint, Node
from asyncrl.planning.traffic import Traffic, traffic_of

_WIDTH = 100
_MOST_RANGES = 6


def describe(plan: Plan, jobs: Sequence[tuple[Request, Partition | None]]) -> str:
    traffic, lines = traffic_of(plan), list[str]()
    for request, partition in jobs:
        lines += ["", *_wrapped(_heading(request, partition))]
        alike: dict[object, list[Node]] = {}
        for node in request.nodes:
            alike.setdefault(_likeness(node), []).append(node)
        for nodes in alike.values():
            lines += ["", *_describe_nodes(nodes, [traffic[node.number] for node in nodes])]
    lines += ["", "Assumed:"]
    for assumption in _assumptions(plan):
        lines += _wrapped(f"- {assumption}", indent="  ")
    return "\n".join(lines)


def _heading(request: Request, partition: Partition | None) -> str:
    settings = request.settings
    asked = settings.memory_bytes
    memory = f"{asked / 2**30:g} GiB ({_size(asked)})" if asked else "the default memory"
    text = (
        f"The job {request.name} asks for {counted(settings.nodes, 'node')}, each with "
        f"{counted(request.cpus, 'CPU')}, {counted(settings.gpus_per_node, 'GPU')} and {memory}."
    )
    if idle := settings.nodes - len(request.nodes):
        text += f" It leaves {counted(idle, 'node')} with no part to run."
    if not partition:
        return f"{text} SLURM does not list the partition's nodes, so their sizes are not checked."
    return f"{text} It is checked against the nodes of the partition {partition.name}."


def _likeness(node: Node) -> object:
    """Nodes are alike if they differ only in their numbers of actors."""
    others = Counter((x.kind, x.device) for x in node.parts if x.kind != "actor")
    return not node.number, frozenset(others.items()), others.total() < len(node.parts)


def _describe_nodes(nodes: list[Node], traffic: list[Traffic]) -> Iterator[str]:
    """Where the nodes differ, each figure is the largest among them."""
    title = f"Node {nodes[0].number}"
    if len(nodes) > 1:
        title = f"Each of {len(nodes):,} nodes ({_ranges([node.number for node in nodes])})"
    usual, least = max(x.usual_bytes for x in nodes), max(x.least_bytes for x in nodes)
    yield f"{title}: about {_size(usual)}, and at least {_size(least)}"
    fullest = max(nodes, key=lambda node: len(node.parts))
    alike: dict[tuple[str, str], list[Footprint]] = {}
    for part in fullest.parts:
        kind = part.name if part.name == "learner" else part.kind  # Rank 0 holds more.
        alike.setdefault((kind, part.device), []).append(part)
    for parts in alike.values():
        first = parts[0]
        fewest = len(parts) - len(fullest.parts) + min(len(node.parts) for node in nodes)
        name = first.name if len(nodes) == 1 else first.kind
        if first.kind == "actor" and fewest < len(parts):
            name = f"{fewest:,} to {len(parts):,} actors"
        elif len(parts) > 1:
            name = f"{len(parts):,} {first.kind}s"
        memory = _size(max(sum(need.usual for need in part.needs) for part in parts))
        row = f"  {name:<24} {memory:>8}{' each' if len(parts) > 1 else ''}"
        if first.device != "cpu":
            row += f", and {_size(max(part.gpu_bytes for part in parts))} on {first.device}"
        yield row
    yield f"  {'shared by the parts':<24} {_size(sum(x.usual for x in fullest.shared)):>8}"
    yield from _describe_flows("in", [each.received for each in traffic])
    yield from _describe_flows("out", [each.sent for each in traffic])


def _describe_flows(direction: str, flows: Sequence[Mapping[str, float]]) -> list[str]:
    busiest = max(flows, key=lambda flow: sum(flow.values()))
    if not busiest:
        return []
    kinds = sorted(busiest, key=busiest.__getitem__, reverse=True)
    listed = ", ".join(f"{kind} {_size(busiest[kind])}" for kind in kinds)
    label = f"{direction}, for each env step"
    return _wrapped(f"  {label:<24} {_size(sum(busiest.values())):>8}: {listed}", " " * 37)


def _assumptions(plan: Plan) -> Iterator[str]:
    config, gpus = plan.config, plan.config.slurm.gpus_per_node
    if config.device == "auto":
        reason = "torch finds the job's GPUs" if gpus else "the job asks for no GPU"
        yield f"device=auto becomes {plan.device}, since {reason}."
    if config.inference == "auto" and plan.has_actors:
        yield f"inference=auto becomes {plan.inference}."
    if config.repeatable == "auto":
        yield f"repeatable=auto becomes {'false' if plan.unrepeatable else 'true'}."
    if not (config.learners.threads or config.slurm.cpus):
        yield "With learners.threads=null, the job asks for one CPU for each learner."
    if plan.off_policy:
        steps = min(plan.capacity, config.stop.steps or plan.capacity)
        yield f"Replay comes to hold {steps:,} steps of {_size(plan.step_bytes)}."
    if not plan.is_paced:
        yield "With algo.updates_per_step=null, traffic is given for one update to each env step."
    if plan.off_policy and (config.replay.sampler or plan.spec.model.state_size):
        yield "A sampled row is one transition. A sequence is larger by its length."
    if plan.spec.source.text:
        yield "The language model is in bf16. Its caches and the tokens sent are not counted."
    yield (
        "Memory does not count what envs, services and datasets hold, the activations of an "
        "encoder, or CUDA's own. Traffic is between nodes, for each env step of the whole run."
    )


def _ranges(numbers: list[int]) -> str:
    """As in `1-7, 9`."""
    present = set(numbers)
    starts = [x for x in numbers if x - 1 not in present]
    ends = [x for x in numbers if x + 1 not in present]
    ranges = [f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True)]
    if len(ranges) > _MOST_RANGES:
        ranges = [*ranges[: _MOST_RANGES - 2], "...", ranges[-1]]
    return ", ".join(ranges)


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5 or unit == "GB":
            break
        count /= 1000
    return f"{count:.2g} {unit}" if count < 9.95 else f"{count:,.0f} {unit}"


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)

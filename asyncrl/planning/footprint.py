"""What the parts of a run take on each node: CPUs, a device and memory.

Each amount of memory is given twice: the least that the run could take, by which a plan is refused,
and an estimate of what it usually takes.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from asyncrl.attributes.kinds import home_of
from asyncrl.compute import devices
from asyncrl.config.layout import (
    EVALUATOR,
    LEARNER,
    MODEL_SERVER,
    REPLAY,
    actor_name,
    numbered,
    service_name,
)
from asyncrl.config.plan import Plan
from asyncrl.learners.td import TDLearner
from asyncrl.planning.traffic import fragment_bytes

FLOAT_BYTES = 4
_LEAST_PROCESS_BYTES, _PROCESS_BYTES = 16_000_000, 50_000_000
"""What a part takes beside the pages that it shares with the forkserver."""
_NODE_BYTES = 350_000_000
"""The supervisor and the forkserver, with torch imported."""
_LOOP_BYTES = 4_000
"""An env with its Loop, Agent and task."""
_VERSIONS_IN_USE = 3
"""Without a schedule, a node has the latest weights, those before, and those that are arriving."""


class Cause(NamedTuple):
    """What in the settings asks for some memory, and how to ask for less."""

    what: str
    fix: str = "Lower it."


class Need(NamedTuple):
    cause: Cause
    least: int
    usual: int
    capacity: int = 0
    """The size that a setting promises to hold, though the run may stop before it is full."""


class Footprint(NamedTuple):
    """What one part takes."""

    name: str
    kind: str
    """What the parts that are like this one are called."""
    cpus: int
    needs: list[Need]
    """In the node's memory."""
    device: str = "cpu"
    gpu_bytes: int = 0


@dataclass
class Node:
    number: int
    parts: list[Footprint] = field(default_factory=list)
    shared: list[Need] = field(default_factory=list)
    """The memory that is there once for all of the parts."""

    @property
    def cpus(self) -> int:
        return sum(part.cpus for part in self.parts)

    @property
    def needs(self) -> list[Need]:
        return [*self.shared, *(need for part in self.parts for need in part.needs)]

    @property
    def least_bytes(self) -> int:
        return sum(need.least for need in self.needs)

    @property
    def usual_bytes(self) -> int:
        return sum(need.usual for need in self.needs)

    def list_parts(self) -> str:
        """As in `learner-1, replay-1, 16 actors`."""
        counts = Counter(part.kind for part in self.parts)
        names = {part.kind: part.name for part in self.parts}
        return ", ".join(names[k] if x == 1 else f"{x:,} {k}s" for k, x in counts.items())


def nodes_of(plan: Plan) -> list[Node]:
    """The nodes that have any parts, in order."""
    layout, parts = plan.layout(), _Parts(plan)
    nodes = {number: Node(number) for number in sorted(set(layout.node_of.values()))}
    for part in parts.of_the_layout():
        nodes[layout.node_of[part.name]].parts.append(part)
    for number, node in nodes.items():
        if relay := layout.relay_on(number):
            node.parts.append(Footprint(relay, "relay", 0, parts.process(_OTHER_PROCESSES)))
        node.shared.append(Need(_OTHER_PROCESSES, 0, _NODE_BYTES))
        if plan.has_actors and (not number or number in layout.nodes_that_act):
            node.shared.append(parts.published_weights())
    return list(nodes.values())


def typed(widths: list[int]) -> str:
    return str(widths).replace(" ", "")


_OTHER_PROCESSES = Cause("Starting the services and other processes", "Use fewer services.")


class _Parts:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._config, self._layout = plan, plan.config, plan.layout()
        self._published = sum(x.published for x in plan.weights.values())
        self._unpublished = sum(x.unpublished for x in plan.weights.values())
        self._trained = sum(plan.weights[policy].trained for policy in plan.spec.trained)
        self._model = Cause(
            f"The model, whose weights are {self._published / 1e6:,.0f} MB,",
            "Use a smaller model, or train it on a GPU."
            if plan.device == "cpu"
            else "Use a smaller model.",
        )

    def of_the_layout(self) -> Iterator[Footprint]:
        config, layout = self._config, self._layout
        yield from map(self._rank, range(config.learners.count))
        for number, policy in enumerate(layout.servers):
            process = self.process(Cause(f"model_servers={config.model_servers}"))
            part = Footprint(numbered(MODEL_SERVER, number), "model server", 1, process)
            yield self._acting(part, policy)
        for shard in range(layout.shards):
            needs = [*self.process(Cause(f"replay.shards={layout.shards}")), self._replay(shard)]
            yield Footprint(numbered(REPLAY, shard), "replay shard", 1, needs)
        for name in map(service_name, config.services):
            yield Footprint(name, name, 1, self.process(_OTHER_PROCESSES))
        if EVALUATOR in layout.node_of:
            needs = [*self.process(_OTHER_PROCESSES), Need(self._model, 0, self._published)]
            part = Footprint(EVALUATOR, EVALUATOR, 0, needs)
            yield self._acting(part, *self._plan.weights) if self._plan.spec.source.text else part
        fix = "Lower it, and raise actors.loops for as many envs."
        needs = self.process(Cause(f"actors.processes={layout.actors}", fix)) + self._envs()
        for number in range(layout.actors):
            yield Footprint(actor_name(number), "actor", 1, needs)

    def process(self, cause: Cause) -> list[Need]:
        inline = self._config.launcher == "inline"
        return [] if inline else [Need(cause, _LEAST_PROCESS_BYTES, _PROCESS_BYTES)]

    def published_weights(self) -> Need:
        """The parts of a node that act on the CPU all map these."""
        schedule = self._plan.schedule(0)
        versions = self._plan.lead + 2 if schedule else _VERSIONS_IN_USE
        return Need(self._model, self._published, versions * self._published)

    def _rank(self, rank: int) -> Footprint:
        plan, config, name = self._plan, self._config, numbered(LEARNER, rank)
        moments = 2 * self._trained
        # A user's own optimiser may keep nothing.
        least = self._published + moments * (home_of(plan.algorithm.make_optimizer) == "asyncrl")
        state = self._published + moments + self._trained * issubclass(plan.algorithm, TDLearner)
        # Ranks average a scaled copy of their gradients, joined into one message.
        gradients = self._trained * (3 if config.learners.count > 1 else 1)
        training = Need(self._model, least, state + gradients + self._unpublished)
        needs = self.process(Cause(f"learners.count={config.learners.count}"))
        on_device = [training, *self._minibatch()]
        (on_device if plan.steps_in_learner else needs).extend(self._round(rank))
        if not rank:
            # A snapshot for checkpoints, and the copy of the weights that is being published.
            needs.append(Need(self._model, least, state + self._published))
            if plan.off_policy and not self._layout.shards:
                (on_device if plan.steps_in_learner else needs).append(self._replay(0))
        part = Footprint(name, LEARNER, config.learners.threads or 1, needs)
        if plan.device == "cpu":
            return part._replace(needs=needs + on_device)
        return part._replace(device=self._device(name), gpu_bytes=sum(x.usual for x in on_device))

    def _acting(self, part: Footprint, *policies: str) -> Footprint:
        """The part with those models on its device."""
        sizes = [self._plan.weights[policy] for policy in policies]
        own = sum(x.unpublished for x in sizes)
        if self._plan.device == "cpu":
            return part._replace(needs=[*part.needs, Need(self._model, 0, own)])
        whole = own + sum(x.published for x in sizes)
        return part._replace(device=self._device(part.name), gpu_bytes=whole)

    def _device(self, name: str) -> str:
        gpus = self._config.slurm.gpus_per_node or 1
        return devices.deal(self._plan.device, self._layout.turn_of(name), gpus)

    def _replay(self, shard: int) -> Need:
        plan, stop, fix = self._plan, self._config.stop, "Lower it."
        if plan.nodes > self._config.replay.shards:
            fix = "Lower it, or spread it over the nodes with replay.shards."
        if plan.sees_images and not plan.stacks_frames:
            fix += " If observations are stacks, let env.frame_stack make them."
        what = f"replay.capacity={plan.capacity:,}, at {plan.step_bytes:,} bytes a step,"
        full = plan.capacity_of(shard) * plan.step_bytes
        reached = int(full * min((stop.steps or plan.capacity) / plan.capacity, 1))
        may_stop_sooner = stop.seconds or stop.score is not None
        return Need(Cause(what, fix), 0 if may_stop_sooner else reached, reached, capacity=full)

    def _envs(self) -> list[Need]:
        """One actor's Loops, and the fragments that they fill."""
        plan, actors, rollout = self._plan, self._config.actors, self._plan.spec.rollout
        if plan.spec.source.text:
            return []
        what = f"actors.loops={actors.loops} in actors.processes={actors.processes}"
        cause = Cause(f"{what}, with algo.rollout={rollout},", "Lower one of them.")
        least = plan.envs_per_actor * (rollout * plan.step_bytes + _LOOP_BYTES // plan.width)
        in_flight = plan.envs_per_actor * rollout * fragment_bytes(plan)
        return [Need(cause, least, least + int(2 * in_flight))]

    def _round(self, rank: int) -> list[Need]:
        """An on-policy batch, as fragments and joined, while the next one arrives."""
        plan, steps = self._plan, self._config.algo.batch_size
        if plan.off_policy or plan.spec.source.text or not plan.has_loops:
            return []
        cause = Cause(f"algo.batch_size={steps}")
        if rank or plan.splits_rounds:
            steps //= self._config.learners.count
        size = int(steps * fragment_bytes(plan))
        # Not every agent need act at every step.
        return [Need(cause, 0 if plan.spec.source.agents else size, 3 * size)]

    def _minibatch(self) -> list[Need]:
        """One rank's rows of an optimiser step, with their activations."""
        plan, algo, model = self._plan, self._config.algo, self._config.model
        if model.encoder or plan.spec.source.text:
            return []
        key = "minibatch_size" if hasattr(algo, "minibatch_size") else "batch_size"
        rows = min(getattr(algo, key), algo.batch_size) // self._config.learners.count
        size = rows * (plan.step_bytes + sum(model.hidden) * FLOAT_BYTES)
        what = f"algo.{key}={getattr(algo, key)} with model.hidden={typed(model.hidden)}"
        return [Need(Cause(what, "Lower one of them."), size, 4 * size)]

"""Estimates the bytes that enter and leave each node, for each env step of the whole run."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gymnasium import Space

from asyncrl.config.layout import LEARNER, REPLAY, actor_name, numbered
from asyncrl.config.plan import Plan
from asyncrl.data import Nest, leaves
from asyncrl.families.shards import outline_for
from asyncrl.planning.auto import updates_per_step
from asyncrl.spaces import blank

_SCALAR_BYTES = 24
"""About the reward, the flags and the other single numbers of one step."""

Shares = Mapping[int, float]
"""By node, a share of some work. The shares add up to 1."""
_FIRST_NODE: Shares = {0: 1}


@dataclass
class Traffic:
    """One node's bytes for each env step, by what they carry."""

    received: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    sent: dict[str, float] = field(default_factory=lambda: defaultdict(float))


def traffic_of(plan: Plan) -> dict[int, Traffic]:
    """By node. What the parts of one node send each other does not count."""
    network = _Network(plan)
    if not plan.spec.source.text:  # The length of a conversation is not known beforehand.
        network.add_fragments()
        network.add_samples()
        network.add_observations()
    network.add_weights()
    network.add_gradients()
    return network.nodes


def fragment_bytes(plan: Plan) -> float:
    """The bytes of one env step in a fragment, which has one more observation than steps."""
    return _step_bytes(plan, observations=1 + 1 / plan.spec.rollout)


def _step_bytes(plan: Plan, observations: float) -> float:
    """With so many observations, for all the agents whose policies are trained."""
    return sum(
        plan.spec.seats(policy) * _row_bytes(plan, policy, observations)
        for policy in plan.spec.trained
    )


def _row_bytes(plan: Plan, policy: str, observations: float) -> float:
    observation, action = plan.spec.models[policy].spaces[:2]
    return observations * _bytes_of(observation) + _bytes_of(action) + _SCALAR_BYTES


def _bytes_of(space: Space[Nest]) -> int:
    return sum(array.nbytes for _, array in leaves(blank(space)))


class _Network:
    def __init__(self, plan: Plan) -> None:
        self.nodes = defaultdict[int, Traffic](Traffic)
        self._plan, self._layout = plan, plan.layout()
        self._ranks = self._shares(numbered(LEARNER, x) for x in range(plan.config.learners.count))
        shards = [numbered(REPLAY, x) for x in range(self._layout.shards)]
        self._replay = self._shares(shards) or _FIRST_NODE

    def add_fragments(self) -> None:
        """From the actors to the parts that take them, and their outlines on to the learner."""
        plan, layout, takers = self._plan, self._layout, self._plan.takers
        if not plan.has_actors:
            return
        size, actors = fragment_bytes(plan), self._shares(map(actor_name, range(layout.actors)))
        if takers.by_loop:
            each = plan.loops // layout.actors
            links = Counter(
                (actor_name(x // each), numbered(REPLAY, takers.of(0, x)))
                for x in range(plan.loops)
            )
            for (actor, shard), loops in links.items():
                ends = layout.node_of[actor], layout.node_of[shard]
                self._send("fragments", size * loops / plan.loops, *ends)
            outline = outline_for(plan)
            passed_on = size if outline is None else _step_bytes(plan, "obs" in outline)
            self._spread("fragments", passed_on, self._replay, _FIRST_NODE)
        elif plan.splits_rounds:
            self._spread("fragments", size, actors, self._ranks)
            self._spread("fragments", _SCALAR_BYTES, self._ranks, _FIRST_NODE)
        else:
            self._spread("fragments", size, actors, self._replay)
            self._spread("fragments", size, self._replay, _FIRST_NODE)

    def add_samples(self) -> None:
        """The rows that the ranks train on, unless they have them as fragments."""
        plan, algo = self._plan, self._plan.config.algo
        if plan.splits_rounds:
            return
        size = fragment_bytes(plan)
        if plan.off_policy or plan.offline:
            row = sum(_row_bytes(plan, policy, observations=2) for policy in plan.spec.trained)
            size = row * algo.batch_size * updates_per_step(algo)
        if plan.takers.by_loop:
            self._spread("samples", size, self._replay, self._ranks)
        else:
            self._spread("samples", size, self._replay, _FIRST_NODE)
            self._spread("samples", size, _FIRST_NODE, self._ranks)

    def add_observations(self) -> None:
        """From each actor to a model server on another node, and the actions back."""
        plan, layout = self._plan, self._layout
        for policy in layout.served:
            rows = plan.spec.seats(policy) / layout.actors
            there = rows * _bytes_of(plan.spec.models[policy].spaces[0])
            back = rows * _row_bytes(plan, policy, observations=0)
            for actor in range(layout.actors):
                own = layout.node_of[actor_name(actor)]
                server = layout.node_of[layout.servers_of(actor)[policy]]
                self._send("observations", there, own, server)
                self._send("actions", back, server, own)

    def add_weights(self) -> None:
        """Each version goes once to each node that acts with it."""
        plan = self._plan
        for node in self._layout.nodes_that_act:
            steps = plan.fragments_per_batch * plan.spec.rollout * plan.width
            self._send("weights", sum(x.published for x in plan.weights.values()) / steps, 0, node)

    def add_gradients(self) -> None:
        """In an all-reduce over a ring, each rank sends the next almost twice its gradients."""
        plan, ranks, ring = self._plan, self._plan.config.learners.count, list(self._ranks)
        size = sum(plan.weights[policy].trained for policy in plan.spec.trained)
        size_per_step = size * 2 * (ranks - 1) / ranks * updates_per_step(plan.config.algo)
        for node, after in zip(ring, [*ring[1:], ring[0]], strict=True):
            self._send("gradients", size_per_step, node, after)

    def _shares(self, parts: Iterable[str]) -> Shares:
        counts = Counter(self._layout.node_of[name] for name in parts)
        return {node: count / counts.total() for node, count in counts.items()}

    def _spread(self, kind: str, size: float, senders: Shares, receivers: Shares) -> None:
        for sender, sent in senders.items():
            for receiver, received in receivers.items():
                self._send(kind, size * sent * received, sender, receiver)

    def _send(self, kind: str, size: float, sender: int, receiver: int) -> None:
        if sender != receiver and size:
            self.nodes[sender].sent[kind] += size
            self.nodes[receiver].received[kind] += size

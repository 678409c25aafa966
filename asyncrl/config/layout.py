"""The names of a run's parts, and the node that each is on.

Actors, model servers and replay shards are each shared out over the nodes in order, so the parts
that talk most are on the same node. `slurm.pin` moves a server, a shard or a service.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError, suggest

LEARNER, REPLAY, MODEL_SERVER, EVALUATOR = "learner", "replay", "model-server", "evaluator"


def numbered(kind: str, number: int) -> str:
    """The first learner, replay shard or model server has no number in its name."""
    return f"{kind}-{number}" if number else kind


def actor_name(number: int) -> str:
    return f"actor-{number}"


def service_name(name: str) -> str:
    return f"services.{name}"


@dataclass(frozen=True)
class Layout:
    config: Config
    nodes: int
    """The nodes of the learner's job. Those of a job of actors are numbered after them."""
    actor_nodes: int
    """The nodes of the actors' own job, or 0 if they have none."""
    actors: int
    served: list[str]
    """The policies that model servers run. Each has `config.model_servers` of them."""

    @property
    def servers(self) -> list[str]:
        """The policy of each model server."""
        return self.served * self.config.model_servers

    @property
    def shards(self) -> int:
        """How many parts hold replay. With 0, any replay is in the learner."""
        replay = self.config.replay
        return replay.shards if replay.server or replay.shards > 1 else 0

    @cached_property
    def node_of(self) -> dict[str, int]:
        """The node of every part, but for the relays that nodes other than the first may have."""
        config, nodes = self.config, self.nodes
        movable = dict.fromkeys(map(service_name, config.services), 0)
        for number in range(len(self.servers)):
            group = number // len(self.served)
            movable[numbered(MODEL_SERVER, number)] = group * nodes // config.model_servers
        movable |= {numbered(REPLAY, x): x * nodes // self.shards for x in range(self.shards)}
        placed = movable | self._pins(movable)
        last, spread = nodes + self.actor_nodes - 1, self.actor_nodes or nodes
        for number in range(self.actors):  # From the back, so that few actors spare the first node.
            placed[actor_name(number)] = last - (self.actors - 1 - number) * spread // self.actors
        placed |= {EVALUATOR: 0} if config.eval.every else {}
        per_node = -(-config.learners.count // nodes)
        return placed | {numbered(LEARNER, x): x // per_node for x in range(config.learners.count)}

    def parts_on(self, node: int) -> list[str]:
        return [name for name, own in self.node_of.items() if own == node]

    @cached_property
    def nodes_that_act(self) -> set[int]:
        """The nodes that need the weights: those of the model servers, or else of the actors."""
        servers = [numbered(MODEL_SERVER, x) for x in range(len(self.servers))]
        return {self.node_of[name] for name in servers or map(actor_name, range(self.actors))}

    def relay_on(self, node: int) -> str | None:
        """The part from which a node's actors and servers get what the learner publishes."""
        has_followers = node in self.nodes_that_act or node in self._nodes_of_actors
        return f"relay-{node}" if node and has_followers else None

    def turn_of(self, name: str) -> int:
        """The number by which a rank, a model server or the evaluator is dealt a GPU.

        A rank's is its own number. On each node, the servers take the numbers after that of the
        node's last rank, and then the evaluator, so none shares a GPU while another is free.
        """
        ranks = [numbered(LEARNER, x) for x in range(self.config.learners.count)]
        if name in ranks:
            return ranks.index(name)
        node = self.node_of.get(name, 0)
        first = max((i + 1 for i, x in enumerate(ranks) if self.node_of[x] == node), default=0)
        servers = [numbered(MODEL_SERVER, x) for x in range(len(self.servers))]
        return first + [*(x for x in servers if self.node_of[x] == node), EVALUATOR].index(name)

    def servers_of(self, actor: int) -> dict[str, str]:
        """The name of the actor's server for each policy. One on its own node is preferred.

        An actor always has the same servers, because they keep its envs' exploration noise.
        """
        chosen, node = {}, self.node_of.get(actor_name(actor))
        for policy in self.served:
            names = [numbered(MODEL_SERVER, i) for i, x in enumerate(self.servers) if x == policy]
            names = [name for name in names if self.node_of[name] == node] or names
            chosen[policy] = names[actor % len(names)]
        return chosen

    @cached_property
    def _nodes_of_actors(self) -> set[int]:
        return {self.node_of[actor_name(x)] for x in range(self.actors)}

    def _pins(self, movable: Mapping[str, int]) -> dict[str, int]:
        pins = dict(_flat(self.config.slurm.pin)) if self.config.launcher == "slurm" else {}
        for name, node in pins.items():
            if name not in movable:
                advice = suggest(name, movable) if movable else "The run has none."
                if name.startswith(MODEL_SERVER) and not self.served:
                    advice = "For model servers, set inference=server."
                raise ConfigError(
                    f"slurm.pin.{name} names no model server, replay shard or service. {advice}"
                )
            if type(node) is not int or not 0 <= node < self.nodes:
                raise ConfigError(
                    f"slurm.pin.{name}={node} must be a node's number, from 0 to {self.nodes - 1}."
                )
        return pins


def _flat(pins: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """On a command line, the dot in `services.NAME` makes a dict."""
    for name, value in pins.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value

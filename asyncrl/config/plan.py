"""The plan of a run: its checked settings, with every `auto` decided.

`planning/planner.py` makes it, and each part of the run is built from it.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncrl import seeds
from asyncrl.actors.spec import ActorSpec
from asyncrl.config.layout import Layout
from asyncrl.config.schema import Config
from asyncrl.learners import Learner
from asyncrl.models.blocks import Blocks
from asyncrl.models.inference import Acting
from asyncrl.replay import memory
from asyncrl.replay.admission import ONE_TAKER, Takers
from asyncrl.replay.schedule import Schedule
from asyncrl.spaces import blank


class Compiling(NamedTuple):
    from_update: int | None
    """The update from which the train step is compiled. None is never."""
    acting: bool


class WeightBytes(NamedTuple):
    """The size of one policy's model."""

    published: int
    """What the learner sends to the parts that act."""
    trained: int
    """The parameters that get gradients."""
    unpublished: int
    """What each part loads for itself, such as the model under a LoRA adapter."""


@dataclass
class Plan:
    algorithm: type[Learner]
    config: Config
    spec: ActorSpec
    eval_spec: ActorSpec
    """It is `spec` itself, unless there is an `eval.env`."""
    values: dict[str, Any]
    """The content of config.yaml. Only the process that was given the classes can name them."""
    name: str
    weights: dict[str, WeightBytes]
    """By policy."""
    width: int
    """The envs in each Loop."""
    groups: int
    envs_per_actor: int
    round_key: str
    """The setting with the env steps that the learner takes at a time."""
    has_loops: bool
    """Whether Loops play envs in training."""
    offline: bool
    """Whether the batches come from `algo.dataset`."""
    steps_in_learner: bool
    """Whether the learner runs the Loop itself, because the env gives tensors."""
    can_split: bool
    """Whether only shipped code sees a round before it is shared out among the learner's ranks."""
    inference: str
    device: str
    precision: str
    threads: int
    """The threads that torch has for an update."""
    spins: bool
    """Whether those threads have cores of their own, on which they can wait without sleeping."""
    branches: bool
    """Whether a compiled train step runs its independent losses on two threads."""
    compiling: Compiling
    unrepeatable: str | None
    """The reason, if the run is not repeatable."""
    block: int
    """The most rows in a forward pass of a repeatable run."""
    notes: list[str] = field(default_factory=list)

    @property
    def waits_for_evaluations(self) -> bool:
        """A run that acts on the results of evaluations does so at the step that they are of."""
        config = self.config
        stops = config.deciding_metrics().get("stop.metric", "").startswith("eval/")
        return bool(config.eval.every and (stops or config.evaluation_callbacks()))

    @property
    def learners_per_node(self) -> int:
        return -(-self.config.learners.count // self.nodes)

    @property
    def off_policy(self) -> bool:
        """Whether the run has replay."""
        return self.spec.off_policy

    @property
    def env_count(self) -> int:
        return self.config.actors.processes * self.envs_per_actor

    @property
    def lead(self) -> int:
        """The rounds that actors may be ahead. By default, each Loop may have two fragments out."""
        enough = math.ceil(2 * self.loops / self.fragments_per_batch)
        return enough if self.config.algo.max_lag is None else self.config.algo.max_lag

    @property
    def loops(self) -> int:
        return self.env_count // self.width

    @property
    def is_paced(self) -> bool:
        """Whether the actors and the learner keep to a ratio of updates to steps."""
        return getattr(self.config.algo, "updates_per_step", 1) is not None

    @property
    def splits_rounds(self) -> bool:
        """Whether each rank takes its own fragments. Their shares must be nearly equal for that."""
        each, over = divmod(self.fragments_per_batch, ranks := self.config.learners.count)
        return self.can_split and self.has_actors and ranks > 1 and (not over or each >= 8)

    @property
    def takers(self) -> Takers:
        if (shards := self.config.replay.shards) > 1:
            return Takers(shards, self.loops, by_loop=True)
        ranks = self.config.learners.count
        return Takers(ranks, self.fragments_per_batch) if self.splits_rounds else ONE_TAKER

    def capacity_of(self, shard: int) -> int:
        """A shard's share of replay is its share of the Loops, so that all keep steps as long."""
        shards, loops = self.config.replay.shards, self.loops
        start, end = (-(-x * loops // shards) for x in (shard, shard + 1))
        return self.capacity * (end - start) // loops

    def layout(self) -> Layout:
        config, served = self.config, self.inference == "server" and self.has_actors
        actor_nodes = config.slurm.actor_nodes if self.actors_apart else 0
        actors = config.actors.processes if self.has_actors else 0
        return Layout(
            config, self.nodes, actor_nodes, actors, list(self.spec.models) if served else []
        )

    def schedule(self, first_version: int) -> Schedule | None:
        if self.unrepeatable or not self.has_actors:
            return None
        loops, lag = self.loops, self.lead
        if not self.off_policy:
            # A schedule always has its whole lag, which harms learning. This much lets every
            # Loop fill a fragment while the ones before are trained.
            lag = min(lag, 2 * math.ceil(loops / self.fragments_per_batch) - 1)
        return Schedule(loops, self.fragments_per_batch, lag, first_version)

    def blocks(self, policy: str, seed: int) -> Blocks | None:
        blocks = Blocks(
            self.block, self.env_count, self.spec.seats(policy), seeds.derive(seed, policy)
        )
        return None if self.unrepeatable else blocks

    def acting(self, policy: str, seed: int, server_device: str | None = None) -> Acting:
        """How a policy's model runs on a server with that device, or else in an actor."""
        # An on-policy ratio starts at 1 only if the actor rounds as the learner does.
        as_learner = server_device or (self.precision == "bf16" and not self.spec.off_policy)
        precision = self.precision if as_learner else "float32"
        blocks = self.blocks(policy, seed)
        return Acting(server_device or "cpu", False, self.compiling.acting, precision, blocks)

    @property
    def has_actors(self) -> bool:
        return self.has_loops and not self.steps_in_learner

    @property
    def nodes(self) -> int:
        return self.config.slurm.nodes if self.config.launcher == "slurm" else 1

    @property
    def actors_apart(self) -> bool:
        """Whether the actors are a SLURM job of their own."""
        apart = self.config.launcher == "slurm" and self.config.slurm.actor_partition
        return bool(apart) and self.has_actors

    @property
    def fragments_per_batch(self) -> int:
        return math.ceil(
            getattr(self.config.algo, self.round_key) / (self.spec.rollout * self.width)
        )

    @property
    def sees_images(self) -> bool:
        return self.spec.sees_images

    @property
    def capacity(self) -> int:
        return self.config.replay.capacity or (100_000 if self.sees_images else 1_000_000)

    @property
    def stacks_frames(self) -> bool:
        return (self.config.env.frame_stack or (4 if self.spec.source.backend.atari else 1)) > 1

    @property
    def step_bytes(self) -> int:
        """The memory that one step takes in the replay buffers of all the trained policies."""
        return sum(
            memory.step_bytes(blank(model.spaces[0]), blank(model.spaces[1]), self.stacks_frames)
            + 2 * 4 * model.state_size
            for model in map(self.spec.models.__getitem__, self.spec.trained)
        )

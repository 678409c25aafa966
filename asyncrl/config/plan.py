"""A checked config, with every `auto` decided."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncrl import seeds
from asyncrl.actors.spec import ActorSpec
from asyncrl.config.schema import Config
from asyncrl.learners import Learner, OfflineLearner, OffPolicyLearner
from asyncrl.models.repeatable import Blocks
from asyncrl.replay.schedule import Schedule


class Compiling(NamedTuple):
    from_update: int | None
    """When the train step is compiled. None is never."""
    acting: bool


@dataclass
class Plan:
    algorithm: type[Learner]
    config: Config
    spec: ActorSpec
    name: str
    width: int
    """Envs in each Loop."""
    groups: int
    envs_per_actor: int
    inference: str
    device: str
    precision: str
    threads: int
    """Of torch."""
    spins: bool
    """Whether those threads have cores of their own, on which they can wait without sleeping."""
    compiling: Compiling
    unrepeatable: str | None
    """Why, if it is."""
    block: int
    steps_in_learner: bool
    """Whether the learner steps an env of tensors itself."""
    values: dict[str, Any]
    """The content of config.yaml. Only the process that was given the classes can name them."""
    eval_spec: ActorSpec
    """`spec` itself, unless there is an `eval.env`."""
    notes: list[str] = field(default_factory=list)

    @property
    def waits_for_evaluations(self) -> bool:
        """If it acts on their results, it does so at the step that they are of."""
        config = self.config
        stops = config.deciding_metrics().get("stop.metric", "").startswith("eval/")
        return bool(config.eval.every and (stops or config.evaluation_callbacks()))

    @property
    def learners_per_node(self) -> int:
        return -(-self.config.learners.count // self.nodes)

    @property
    def off_policy(self) -> bool:
        return issubclass(self.algorithm, OffPolicyLearner)

    @property
    def env_count(self) -> int:
        return self.config.actors.processes * self.envs_per_actor

    @property
    def lead(self) -> int:
        """Rounds that actors may be ahead. Unless set, enough for two fragments from each Loop."""
        enough = math.ceil(2 * self.env_count / self.width / self.fragments_per_batch)
        return enough if self.config.algo.max_lag is None else self.config.algo.max_lag

    def schedule(self, first_version: int) -> Schedule | None:
        if self.unrepeatable or not self.has_actors:
            return None
        loops, lag = self.env_count // self.width, self.lead
        if not self.off_policy:
            # A schedule always has its whole lag, which harms learning. This much lets every
            # Loop fill a fragment while the ones before are trained.
            lag = min(lag, 2 * math.ceil(loops / self.fragments_per_batch) - 1)
        return Schedule(loops, self.fragments_per_batch, lag, first_version)

    def blocks(self, seed: int) -> dict[str, Blocks]:
        """By policy, in a repeatable run."""
        lanes = {x: self.env_count * self.spec.seats(x) for x in self.spec.models}
        found = {k: Blocks(min(x, self.block), seeds.derive(seed, k)) for k, x in lanes.items()}
        return {} if self.unrepeatable else found

    @property
    def offline(self) -> bool:
        return issubclass(self.algorithm, OfflineLearner)

    @property
    def has_actors(self) -> bool:
        return not (self.offline or self.steps_in_learner)

    @property
    def nodes(self) -> int:
        return self.config.slurm.nodes if self.config.launcher == "slurm" else 1

    @property
    def actors_apart(self) -> bool:
        """Whether they are a job of their own."""
        apart = self.config.launcher == "slurm" and self.config.slurm.actor_partition
        return bool(apart) and self.has_actors

    @property
    def round_key(self) -> str:
        """The setting with the env steps that the learner takes at a time."""
        return "train_every" if self.off_policy else "batch_size"

    @property
    def rollout(self) -> int:
        """The steps of a fragment. With text, a fragment is a group, and these are its episodes."""
        return self.config.algo.group_size if self.spec.source.text else self.config.algo.rollout

    @property
    def fragments_per_batch(self) -> int:
        return math.ceil(getattr(self.config.algo, self.round_key) / (self.rollout * self.width))

    @property
    def sees_images(self) -> bool:
        return self.spec.sees_images

    @property
    def capacity(self) -> int:
        return self.config.replay.capacity or (100_000 if self.sees_images else 1_000_000)

"""A checked config, with every `auto` decided."""

import math
from dataclasses import dataclass, field
from typing import Any

from asyncrl.actors.spec import ActorSpec
from asyncrl.compute import devices
from asyncrl.config.auto import Compiling
from asyncrl.config.schema import Config
from asyncrl.learners import Learner, OfflineLearner, OffPolicyLearner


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
    threads: int
    """Of torch."""
    compiling: Compiling
    values: dict[str, Any]
    """The content of config.yaml. Only the process that was given the classes can name them."""
    notes: list[str] = field(default_factory=list)

    @property
    def precision(self) -> str:
        return devices.resolve_precision(self.config.precision, self.device)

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

    @property
    def offline(self) -> bool:
        return issubclass(self.algorithm, OfflineLearner)

    @property
    def nodes(self) -> int:
        return self.config.slurm.nodes if self.config.launcher == "slurm" else 1

    @property
    def actors_apart(self) -> bool:
        """Whether they are a job of their own."""
        apart = self.config.launcher == "slurm" and self.config.slurm.actor_partition
        return bool(apart) and not self.offline

    @property
    def round_key(self) -> str:
        """The setting with the env steps that the learner takes at a time."""
        return "train_every" if self.off_policy else "batch_size"

    @property
    def fragments_per_batch(self) -> int:
        algo = self.config.algo
        return math.ceil(getattr(algo, self.round_key) / (algo.rollout * self.width))

    @property
    def sees_images(self) -> bool:
        return self.spec.sees_images

    @property
    def capacity(self) -> int:
        return self.config.replay.capacity or (100_000 if self.sees_images else 1_000_000)

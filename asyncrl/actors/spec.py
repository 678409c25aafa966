"""What an actor or an evaluator needs to know to run Loops."""

from collections.abc import Hashable
from dataclasses import dataclass

from asyncrl.envs.source import EnvSource
from asyncrl.models.model import ModelSpec
from asyncrl.models.observations import has_images
from asyncrl.replay.packed_info import InfoPacker
from asyncrl.rpc import Handle
from asyncrl.settings import Target


@dataclass
class ActorSpec:
    """The envs, the models and the Loop of a run."""

    source: EnvSource
    models: dict[str, ModelSpec]
    """The model of each policy."""
    loop: Target
    algo: object
    """The algorithm's settings."""
    services: dict[str, Handle]
    timeout: float | None
    players: dict[str, list[Hashable]]
    """The agents that each policy can play, if the env has several."""
    frozen: set[str]
    rollout: int
    """The steps of a fragment. With text, a fragment is a group, and these are its episodes."""
    off_policy: bool
    """Whether the algorithm can learn from actions that its model did not choose."""
    bounds_lag: bool
    has_callbacks: bool
    tool_timeout: float | None
    info_keys: tuple[str, ...]
    info_packer: InfoPacker | None
    """Keeps what hindsight needs of each step's `info`."""

    @property
    def model(self) -> ModelSpec:
        return next(iter(self.models.values()))

    @property
    def trained(self) -> list[str]:
        return [policy for policy in self.models if policy not in self.frozen]

    @property
    def sees_images(self) -> bool:
        return any(has_images(model_spec.spaces.observation) for model_spec in self.models.values())

    def seats(self, policy: str) -> int:
        """How many agents of one env the policy can play."""
        return len(self.players[policy]) or 1

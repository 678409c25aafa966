"""What an actor or an evaluator needs to know to run Loops."""

from dataclasses import dataclass
from typing import Any

from asyncrl.envs.source import EnvSource
from asyncrl.errors import suggest
from asyncrl.models.model import ModelSpec
from asyncrl.models.observations import has_images
from asyncrl.replay.packed_info import InfoPacker
from asyncrl.rpc import Handle
from asyncrl.settings import Target


class Services(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"The run has no service {name!r}. Add services.{name}=my_module.MyRemote. "
            + (suggest(name, self) if self else "")
        )


@dataclass
class ActorSpec:
    """The envs, the models and the Loop of a run."""

    source: EnvSource
    models: dict[str, ModelSpec]
    """By policy."""
    loop: Target
    services: dict[str, Handle]
    timeout: float | None
    players: dict[str, list[Any]]
    """The agents that each policy can play, if the env has several."""
    frozen: set[str]
    bounds_lag: bool = True
    tool_timeout: float | None = None
    info_keys: tuple[str, ...] = ()
    info_packer: InfoPacker | None = None
    """For what hindsight needs of each step's `info`."""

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
        """The lanes that each env needs of a policy."""
        return len(self.players[policy]) or 1

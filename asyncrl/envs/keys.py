"""Narrows a Dict observation to the keys that `model.actor_keys` and `model.critic_keys` name, and
adds a multi-agent env's `state()` as a key. `EnvSource` applies this to the env's spaces."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from gymnasium import Space
from gymnasium.spaces import Dict

from asyncrl.data import Nest
from asyncrl.envs import masks
from asyncrl.envs.backends import AnyEnv
from asyncrl.errors import ConfigError, suggest
from asyncrl.spaces import OWN, STATE, SomeKeys


class ObservedKeys(NamedTuple):
    named: frozenset[str] = frozenset()
    """The keys that the actor or the critic reads."""
    others: frozenset[str] | None = None
    """The keys that are also kept, if the env has them. None keeps all."""

    @classmethod
    def of(
        cls, actor: Sequence[str] | None, critic: Sequence[str] | None, others: Collection[str] = ()
    ) -> "ObservedKeys":
        named = frozenset([*(actor or ()), *(critic or ())])
        return cls(named, frozenset([*others, masks.KEY]) if actor else None)

    def narrow(self, space: Space[Nest]) -> Space[Nest]:
        if self.others is None or not isinstance(space, Dict):
            return space
        for key in sorted(self.named - space.spaces.keys()):
            raise ConfigError(
                f"model.actor_keys or model.critic_keys names {key}, which the observation lacks. "
                + suggest(key, space.spaces)
            )
        return SomeKeys(space, self.named | self.others)

    def adds_state(self, space: Space[Nest]) -> bool:
        """Whether `env.state()` must be added for an agent that has this observation space."""
        return STATE in self.named and not (isinstance(space, Dict) and STATE in space.spaces)

    def of_agent(self, env: AnyEnv, agent: Hashable) -> Space[Nest]:
        if not self.adds_state(space := env.observation_space(agent)):
            return self.narrow(space)
        if not isinstance(getattr(env, "state_space", None), Space):
            raise ConfigError(
                f"The key {STATE} is env.state(), but the env has no state_space. Give it both."
            )
        own = space.spaces if isinstance(space, Dict) else {OWN: space}
        return self.narrow(Dict([*own.items(), (STATE, env.state_space)]))


def with_state(space: Space[Nest], obs: Nest, state: Nest) -> Nest:
    """Add the env's `state` to an agent's observation. `space` is that agent's own space."""
    return {**(obs if isinstance(space, Dict) else {OWN: obs}), STATE: state}

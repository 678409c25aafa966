"""Which keys of its env's observations a run uses, and `env.state()` as one of them."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.spaces import Dict

from asyncrl.data import Nest
from asyncrl.envs import masks
from asyncrl.errors import ConfigError, suggest
from asyncrl.spaces import OWN, STATE, SomeKeys


class ObservedKeys(NamedTuple):
    named: frozenset[str] = frozenset()
    """Those of the actor and of the critic."""
    others: frozenset[str] | None = None
    """Those that are kept beside them, if the env has them. None is all."""

    @classmethod
    def of(
        cls, actor: Sequence[str] | None, critic: Sequence[str] | None, others: Collection[str] = ()
    ) -> "ObservedKeys":
        named = frozenset([*(actor or ()), *(critic or ())])
        return cls(named, frozenset([*others, masks.KEY]) if actor else None)

    def narrow(self, space: Space[Any]) -> Space[Any]:
        if self.others is None or not isinstance(space, Dict):
            return space
        for key in sorted(self.named - space.spaces.keys()):
            raise ConfigError(
                f"model.actor_keys or model.critic_keys names {key}, which the observation lacks. "
                + suggest(key, space.spaces)
            )
        return SomeKeys(space, self.named | self.others)

    def adds_state(self, space: Space[Any]) -> bool:
        """For one of several agents, with that space of its own."""
        return STATE in self.named and not (isinstance(space, Dict) and STATE in space.spaces)

    def of_agent(self, env: Any, agent: Any) -> Space[Any]:
        if not self.adds_state(space := env.observation_space(agent)):
            return self.narrow(space)
        if not isinstance(getattr(env, "state_space", None), Space):
            raise ConfigError(
                f"The key {STATE} is env.state(), but the env has no state_space. Give it both."
            )
        own = space.spaces if isinstance(space, Dict) else {OWN: space}
        return self.narrow(Dict([*own.items(), (STATE, env.state_space)]))


def with_state(space: Space[Any], obs: Nest, state: Nest) -> Nest:
    """`space` is the agent's own."""
    return {**(obs if isinstance(space, Dict) else {OWN: obs}), STATE: state}

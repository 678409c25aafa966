"""Splits a Dict observation space into the keys that a `Model`'s actor and its critic each see."""

from gymnasium import Space
from gymnasium.spaces import Dict

from asyncrl.data import Nest
from asyncrl.errors import ConfigError, suggest
from asyncrl.models.config import ModelConfig
from asyncrl.spaces import STATE, SomeKeys


def groups_of(space: Space[Nest], config: ModelConfig) -> tuple[Space[Nest], Space[Nest]]:
    """The actor's space and the critic's. They are one object if they have the same keys."""
    named = {"actor_keys": config.actor_keys, "critic_keys": config.critic_keys}
    if not (given := [name for name, keys in named.items() if keys]):
        return space, space
    if not isinstance(space, Dict):
        raise ConfigError(f"model.{given[0]} needs a Dict observation, but the env has {space}.")
    for name in given:
        for key in (key for key in named[name] or () if key not in space.spaces):
            raise ConfigError(
                f"model.{name}: the observation has no key {key}. {suggest(key, space.spaces)}"
            )
    private = {STATE}.intersection(config.critic_keys or ())
    if not (keys := config.actor_keys or space.spaces.keys() - private):
        raise ConfigError(f"The policy would see nothing. Set model.actor_keys=[{STATE}].")
    actor = SomeKeys(space, keys)
    same = set(config.critic_keys or keys) == set(keys)
    return actor, actor if same else SomeKeys(space, config.critic_keys or ())

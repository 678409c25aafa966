"""Defaults that depend on the env or on other settings, and that give way to the user's choices."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from gymnasium.spaces import Box

from asyncrl.algorithms.ppo import PPO
from asyncrl.config.schema import Config
from asyncrl.data import leaves
from asyncrl.learners import Learner, OffPolicyLearner
from asyncrl.models import ActorCritic, QActorCritic
from asyncrl.models.observations import image_axes
from asyncrl.replay import Sequences, memory
from asyncrl.spaces import Spaces, as_nest, blank

_SEQUENCES_PER_UPDATE = 16
"""At their default length they have 256 steps, so an update costs about twice a plain one."""
_SMALL_MINIBATCHES = {"replay.prefetch": 32}
"""They share the cost of one update's call. Large ones take memory, and priorities would age."""
_SMALL_MINIBATCH_BYTES = 1 << 18

_MODEL_OF_IMAGES: dict[str, object] = {"model.hidden": []}
"""A CNN ends in a wide layer of its own. Narrow tanh layers after that one slow learning down."""
_PPO_ON_IMAGES = {"algo.lr": 5e-4, "algo.epochs": 4}
"""With more or longer steps, a CNN's policy leaves PPO's clip far behind within one batch."""
_PPO_ON_BOXES = {"model.log_std": 0.0}
"""PPO narrows its Gaussian quickly, so from a narrower start it stops exploring too soon."""


def set_recurrent_defaults(config: Config, given: Mapping[str, Any]) -> list[str]:
    """`algo.batch_size` then counts sequences, which are dear for an actor with several critics."""
    sampler = config.replay.sampler
    has_critics = isinstance(config.algo, QActorCritic.Settings)
    if not (
        config.model.recurrent and has_critics and sampler and issubclass(sampler.cls, Sequences)
    ):
        return []
    defaults = {"algo.batch_size": _SEQUENCES_PER_UPDATE}
    return set_defaults(config, given, defaults, "The default for replayed sequences")


def set_replay_defaults(
    config: Config, given: Mapping[str, Any], spaces: Collection[Spaces]
) -> list[str]:
    """Sample more minibatches at once, if they are small and a round pays for more."""
    algo, replay = config.algo, config.replay
    if not isinstance(algo, OffPolicyLearner.Config) or replay.prioritized or replay.sampler:
        return []
    step = sum(memory.step_bytes(blank(x.observation), blank(x.action), False) for x in spaces)
    is_small = algo.batch_size * step <= _SMALL_MINIBATCH_BYTES
    has_more = algo.train_every * (algo.updates_per_step or 1) > replay.prefetch
    if not (is_small and has_more):
        return []
    return set_defaults(config, given, _SMALL_MINIBATCHES, "The default for small minibatches")


def set_defaults_for_spaces(
    algorithm: type[Learner],
    config: Config,
    given: Mapping[str, Any],
    spaces: Collection[Spaces],
    starts_trained: bool,
) -> list[str]:
    """Suit the default networks of `ActorCritic` to images, and PPO to images and to Box actions.

    `spaces` are those of each policy. Saved weights bring a deviation of their own.
    """
    if not issubclass(algorithm.Model, ActorCritic):
        return []
    is_ppo, defaults = issubclass(algorithm, PPO), dict[str, object]()
    observations = [x for each in spaces for _, x in leaves(as_nest(each.observation))]
    # A GRU is as wide as its input, and other parts of an observation need layers of their own.
    if all(map(image_axes, observations)) and not (config.model.recurrent or config.model.encoder):
        defaults |= _MODEL_OF_IMAGES | (_PPO_ON_IMAGES if is_ppo else {})
    actions = [x for each in spaces for _, x in leaves(as_nest(each.action))]
    if is_ppo and not starts_trained and any(isinstance(x, Box) for x in actions):
        defaults |= _PPO_ON_BOXES
    return set_defaults(config, given, defaults, "The defaults for this env's spaces")


def set_defaults(
    config: Config, given: Mapping[str, Any], defaults: Mapping[str, object], title: str
) -> list[str]:
    """Change the settings that are neither in the `given` groups nor declared by a user's class.

    It returns a note for the user that starts with `title`, if anything has changed.
    """
    words = []
    for key, value in defaults.items():
        group_name, _, name = key.partition(".")
        group = getattr(config, group_name)
        is_free = name not in (given.get(group_name) or {}) and _is_shipped(group, name)
        if is_free and getattr(group, name) != value:
            vars(group)[name] = copy.copy(value)
            words.append(f"{key}={value}")
    return [f"{title}: {' '.join(words)}."] if words else []


def _is_shipped(group: object, name: str) -> bool:
    """Whether the group has that setting, with a default that no class of the user's gave."""
    owners = [cls for cls in type(group).__mro__ if name in vars(cls)]
    return hasattr(group, name) and all(x.__module__.startswith("asyncrl.") for x in owners)

"""Defaults of `algo` that depend on other settings, and that give way to what the user chose."""

from collections.abc import Collection, Mapping

from asyncrl.config.schema import Config
from asyncrl.models import QActorCritic
from asyncrl.replay import Sequences

_SEQUENCES_PER_UPDATE = 16
"""At their default length they have 256 steps, so an update costs about twice a plain one."""


def set_recurrent_defaults(config: Config, given: Collection[str]) -> list[str]:
    """`algo.batch_size` then counts sequences, which are dear for an actor with several critics."""
    sampler = config.replay.sampler
    has_critics = isinstance(config.algo, QActorCritic.Settings)
    if not (
        config.model.recurrent and has_critics and sampler and issubclass(sampler.cls, Sequences)
    ):
        return []
    defaults = {"batch_size": _SEQUENCES_PER_UPDATE}
    return set_defaults(config, given, defaults, "The default for replayed sequences")


def set_defaults(
    config: Config, given: Collection[str], defaults: Mapping[str, float], title: str
) -> list[str]:
    """Change the settings that are neither `given` nor declared by a user's own class.

    It returns a note for the user that starts with `title`, if anything has changed.
    """
    algo = config.algo
    changes = {
        name: value
        for name, value in defaults.items()
        if name not in given and _is_shipped(type(algo), name) and getattr(algo, name) != value
    }
    vars(algo).update(changes)
    words = " ".join(f"algo.{name}={value}" for name, value in changes.items())
    return [f"{title}: {words}."] if changes else []


def _is_shipped(settings: type, name: str) -> bool:
    """Whether the class has that setting, with a default that one of our classes gave."""
    owner = next((cls for cls in settings.__mro__ if name in vars(cls)), None)
    return owner is not None and owner.__module__.startswith("asyncrl.")

"""Which algorithms can play which games of OpenSpiel, and who they face in evaluation."""

from asyncrl.envs.backends import OpenSpiel
from asyncrl.envs.config import EnvConfig
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError
from asyncrl.learners import Learner

_CHANGES_TO_AN_ENV = (
    *("wrappers", "frame_skip", "pixels", "resize", "frame_stack"),
    *("reward_scale", "clip_reward", "life_terminal"),
)


def check_players(algorithm: type[Learner], source: EnvSource, for_training: bool) -> None:
    """An algorithm with `check_game(game)` plays every seat. Any other can play only alone."""
    name, backend = algorithm.__name__.lower(), source.backend
    game = backend.game if isinstance(backend, OpenSpiel) else None
    if not hasattr(algorithm, "check_game"):
        if game and game.num_players() > 1 and for_training:
            raise ConfigError(
                f"{name} would take the moves of every player of {source.name} for its own, and "
                "learn values of the wrong sign. Use algo=alphazero, or the game's form in "
                "env.backend=pettingzoo."
            )
        return
    if not game:
        raise ConfigError(
            f"{name} searches a game of OpenSpiel, but {source.name} is not one. Set "
            "env.backend=openspiel and an env.id such as connect_four."
        )
    algorithm.check_game(game)
    plain = EnvConfig()
    for key in _CHANGES_TO_AN_ENV:
        if getattr(source.config, key) not in (getattr(plain, key), False):
            raise ConfigError(
                f"{name} searches the game's own positions, which env.{key} does not change. "
                "Remove that setting."
            )


def can_train(algorithm: type[Learner], source: EnvSource) -> bool:
    try:
        check_players(algorithm, source, for_training=True)
    except ConfigError:
        return False
    return True


def seat_opponent(source: EnvSource, opponent: str | None) -> None:
    """The envs that this source makes from now on have that bot in the other seat."""
    if isinstance(source.backend, OpenSpiel):
        source.backend.opponent = opponent
    elif opponent is not None:
        raise ConfigError(
            f"eval.opponent is for games of env.backend=openspiel, and {source.name} is not one. "
            "Remove it."
        )

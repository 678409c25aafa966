"""Gives the planner defaults that suit hindsight replay, for settings that nobody has chosen."""

from collections.abc import Mapping
from typing import Any

from asyncrl.algorithms.dqn import DQN
from asyncrl.config.defaults import set_defaults
from asyncrl.config.goal_trial import try_out
from asyncrl.config.schema import Config
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError
from asyncrl.launch.part import failed
from asyncrl.learners import Learner
from asyncrl.replay import Hindsight
from asyncrl.replay.packed_info import InfoPacker
from asyncrl.seeds import keeping_globals, seed_globals

_SHORTEST, _USUAL, _LONGEST = 10, 50, 100
"""The horizons, in steps, from which the discount is chosen."""
_PRIORITIES = "alpha", "beta"
_DEFAULTS = {"algo.n_step": 1, "algo.lr": 1e-3, "algo.temperature": 0.1, "algo.noise_std": 0.2}
"""Rewards are sparse and values are small, so SAC's usual temperature would drown them."""


def defaults_outside_algo(algorithm: type[Learner], values: Mapping[str, object]) -> dict[str, Any]:
    """The algorithm's `defaults`, but with `replay.her` DQN samples uniformly.

    A step's last error was for another goal than its next one, so it is a poor priority.
    """
    defaults, replay = algorithm.defaults, values.get("replay")
    uniform = isinstance(replay, dict) and replay.get("her") and not replay.keys() & _PRIORITIES
    if uniform and defaults.get("replay") is DQN.defaults["replay"]:
        return defaults | {"replay": defaults["replay"] | {"prioritized": False}}
    return defaults


def plan_hindsight(
    config: Config, given: Mapping[str, Any], source: EnvSource, spaces: Any
) -> InfoPacker | None:
    """If the run uses hindsight, set its defaults, and give the packer of the `info` it needs."""
    if not (config.replay.sampler and issubclass(config.replay.sampler.cls, Hindsight)):
        return None
    try:
        with keeping_globals():
            seed_globals(0)
            trial = try_out(source, spaces)
    except ConfigError:
        raise
    except Exception as error:
        raise failed(f"A first episode of {source.name}", error) from None
    limits = [limit for limit in (trial.length, source.backend.max_steps) if limit]
    horizon = _horizon(min(limits, default=_USUAL))
    defaults = {"algo.gamma": round(1 - 1 / horizon, 4)} | _DEFAULTS
    source.notes += set_defaults(config, given, defaults, "Hindsight's defaults for this env")
    return trial.info


def _horizon(limit: int) -> float:
    """`1 / (1 - gamma)` for episodes with that time limit. For short ones it is the limit.

    With a longer horizon, the errors of values for goals that are never reached add up until they
    hide the way. A long limit mostly leaves time to spare, so a third of it counts.
    """
    return max(limit, _SHORTEST) if limit <= _USUAL else min(max(limit / 3, _USUAL), _LONGEST)

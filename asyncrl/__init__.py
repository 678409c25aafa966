"""Distributed reinforcement learning from plain sequential env-agent loops."""

import importlib
from typing import TYPE_CHECKING, Any

# Lazily, so that `Remote` and `Program` need no torch and the command line starts at once.
_HOMES = {
    "algorithms.appo": ["APPO"],
    "algorithms.impala": ["IMPALA"],
    "algorithms.ppo": ["PPO"],
    "data": ["Batch", "Step"],
    "errors": ["ConfigError", "EnvError", "PartFailed", "RemoteError", "Unavailable"],
    "launch": ["Program"],
    "learners": ["Learner", "OnPolicyLearner", "gae", "vtrace"],
    "loops": ["Agent", "Loop", "VectorLoop"],
    "models": ["ActorCritic", "Model", "ModelServer"],
    "rpc": ["Remote", "remote"],
    "runs": ["Run"],
    "settings": ["setting"],
    "training": ["Policy", "evaluate", "load", "make_env", "resume", "train"],
}
__all__ = [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
    from asyncrl.algorithms.appo import APPO as APPO
    from asyncrl.algorithms.impala import IMPALA as IMPALA
    from asyncrl.algorithms.ppo import PPO as PPO
    from asyncrl.data import Batch as Batch
    from asyncrl.data import Step as Step
    from asyncrl.errors import ConfigError as ConfigError
    from asyncrl.errors import EnvError as EnvError
    from asyncrl.errors import PartFailed as PartFailed
    from asyncrl.errors import RemoteError as RemoteError
    from asyncrl.errors import Unavailable as Unavailable
    from asyncrl.launch import *  # noqa: F403
    from asyncrl.learners import *  # noqa: F403
    from asyncrl.loops import *  # noqa: F403
    from asyncrl.models import *  # noqa: F403
    from asyncrl.rpc import *  # noqa: F403
    from asyncrl.runs import *  # noqa: F403
    from asyncrl.settings import setting as setting
    from asyncrl.training import *  # noqa: F403


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"asyncrl.{home}"), name)
    raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

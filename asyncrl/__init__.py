"""Distributed reinforcement learning from plain sequential env-agent loops."""

import importlib
from typing import TYPE_CHECKING, Any

# Lazily, so that `Remote` and `Program` need no torch and the command line starts at once.
_HOMES = {
    "algorithms.appo": ["APPO"],
    "algorithms.bc": ["BC"],
    "algorithms.ddpg": ["DDPG"],
    "algorithms.dqn": ["DQN"],
    "algorithms.impala": ["IMPALA"],
    "algorithms.ppo": ["PPO"],
    "algorithms.redq": ["REDQ"],
    "algorithms.sac": ["SAC"],
    "algorithms.td3": ["TD3"],
    "data": ["Batch", "Step"],
    "errors": ["ConfigError", "EnvError", "PartFailed", "RemoteError", "Unavailable"],
    "launch": ["Program"],
    "learners": [
        "Learner",
        "LearnerGroup",
        "OffPolicyLearner",
        "OfflineLearner",
        "OnPolicyLearner",
        "gae",
        "vtrace",
    ],
    "loops": ["Agent", "Loop", "MultiAgentLoop", "VectorLoop"],
    "models": ["ActorCritic", "Model", "ModelServer", "OffPolicyModel", "QActorCritic"],
    "registry.agents": ["SharedAgent", "get_agent", "list_agents"],
    "registry.api": ["evaluate", "rerun"],
    "registry.repo": ["Repo"],
    "registry.transfer": ["publish", "pull"],
    "replay": ["Replay"],
    "rpc": ["Remote", "remote"],
    "runs": ["Run"],
    "settings": ["setting"],
    "training": ["Policy", "load", "make_env", "record", "resume", "train"],
}
__all__ = [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
    from asyncrl.algorithms.appo import APPO as APPO
    from asyncrl.algorithms.bc import BC as BC
    from asyncrl.algorithms.ddpg import DDPG as DDPG
    from asyncrl.algorithms.dqn import DQN as DQN
    from asyncrl.algorithms.impala import IMPALA as IMPALA
    from asyncrl.algorithms.ppo import PPO as PPO
    from asyncrl.algorithms.redq import REDQ as REDQ
    from asyncrl.algorithms.sac import SAC as SAC
    from asyncrl.algorithms.td3 import TD3 as TD3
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
    from asyncrl.registry.agents import SharedAgent as SharedAgent
    from asyncrl.registry.agents import get_agent as get_agent
    from asyncrl.registry.agents import list_agents as list_agents
    from asyncrl.registry.api import evaluate as evaluate
    from asyncrl.registry.api import rerun as rerun
    from asyncrl.registry.repo import Repo as Repo
    from asyncrl.registry.transfer import publish as publish
    from asyncrl.registry.transfer import pull as pull
    from asyncrl.replay import *  # noqa: F403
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

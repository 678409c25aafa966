"""Plays a few random episodes of a goal env while a run with hindsight replay is planned. They show
the env's time limit, and which entries of `info` its reward depends on."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from asyncrl.data import Nest, Step
from asyncrl.envs import masks
from asyncrl.envs.backends import AnyEnv, EnvRequest
from asyncrl.envs.source import EnvSource
from asyncrl.replay.goal_methods import METHODS, method_of
from asyncrl.replay.packed_info import InfoPacker
from asyncrl.rpc.worker import OwnLoop
from asyncrl.spaces import ACHIEVED, DESIRED, Spaces, choices

_EPISODES = 8
_MOST_STEPS = 50
"""The most steps of one episode. An episode that lasts longer ends the trial."""


class GoalTrial(NamedTuple):
    """What a few episodes of random actions have shown."""

    length: int | None = None
    """The time limit, if the episodes reached one."""
    info: InfoPacker | None = None
    """Packs the entries that `compute_reward` or `compute_terminated` read, if they read any."""


def try_out(source: EnvSource, spaces: Any) -> GoalTrial:
    """Play the episodes. The result is empty unless the env is a plain one with a single agent."""
    if source.agents or source.is_async or source.tensors or source.text:
        return GoalTrial()
    if not {ACHIEVED, DESIRED} <= getattr(spaces.observation, "spaces", {}).keys():
        return GoalTrial()  # Hindsight refuses it.
    with contextlib.chdir(Path.cwd()):
        return OwnLoop().call(_try_out, source, spaces)


def _try_out(source: EnvSource, spaces: Spaces) -> GoalTrial:
    made, _ = source.make(EnvRequest(0))
    try:
        if source.vector and not hasattr(made, "envs"):
            return GoalTrial()
        env = made.envs[0] if source.vector else made
        methods = [method for name in METHODS if (method := method_of(env, name))]
        read: set[str] = set()
        infos, lengths, limit = [], [], None
        for seed in range(_EPISODES):
            steps = list(_play(env, spaces, seed, source.config.action_mask))
            for step in steps:
                _note_reads(methods, step.obs, _Watched(step.info, read))
                infos.append(step.info)
            lengths.append(len(steps))
            if steps[-1].truncated or len(steps) == _MOST_STEPS:
                limit = len(steps) if steps[-1].truncated else None
                break
        else:
            if 2 * lengths.count(max(lengths)) > len(lengths):
                limit = max(lengths)  # Some envs report their time limit as `terminated`.
    finally:
        if hasattr(made, "close"):
            made.close()
    return GoalTrial(limit, InfoPacker.fitting(read, infos) if read else None)


def _play(env: AnyEnv, spaces: Spaces, seed: int, masked: bool) -> Iterator[Step]:
    """Play one random episode, and yield a copy of each step."""
    space: Any = copy.deepcopy(spaces.action)
    space.seed(seed)
    obs, info = env.reset(seed=seed)
    for _ in range(_MOST_STEPS):
        legal = masks.find(obs, info) if masked else None
        if legal is not None:
            legal = masks.read(legal, spaces).astype(np.int8)
            if not isinstance(space, Discrete):
                legal = tuple(np.split(legal, choices(space).cumsum()[:-1]))
        obs, reward, terminated, truncated, info = env.step(space.sample(legal))
        yield Step(copy.deepcopy(obs), reward, terminated, bool(truncated), dict(info))
        if terminated or truncated:
            return


def _note_reads(methods: list[Callable[..., object]], obs: Nest, info: "_Watched") -> None:
    """Call each method for a missed goal and a reached one, as one row and as a batch of one."""
    for method in methods:
        for goal in obs[DESIRED], obs[ACHIEVED]:
            rows = np.asarray(obs[ACHIEVED])[None], np.asarray(goal)[None], np.array([info])
            for arguments in (obs[ACHIEVED], goal, info), rows:
                # It may take only one of the two forms. Hindsight reports one that takes neither.
                with contextlib.suppress(Exception):
                    method(*arguments)


class _Watched(dict[str, object]):
    """An `info` dict that adds each key which is asked for to the set `read`."""

    def __init__(self, info: Mapping[str, object], read: set[str]) -> None:
        super().__init__(info)
        self._read = read

    def __getitem__(self, key: str) -> object:
        if isinstance(key, str) or super().__contains__(key):  # `info[0]` expects a batch.
            self._read.add(key)
        return super().__getitem__(key)

    # Unlike those of dict, these read through `__getitem__`.
    __contains__ = Mapping.__contains__
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

"""Saves the episodes of an evaluation as a Minari dataset, for `asyncrl record` and `rerun`."""

import copy
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from asyncrl.config.overrides import Override
from asyncrl.data import Nest, Step, stack
from asyncrl.envs import masks
from asyncrl.envs.config import EnvConfig
from asyncrl.errors import ConfigError
from asyncrl.extras import require
from asyncrl.loops import Loop
from asyncrl.policy import lineage
from asyncrl.policy.evaluation import Evaluation
from asyncrl.spaces import Spaces, in_use

RAW = [Override("env.reward_scale", 1.0), Override("env.clip_reward", False)]
"""The overrides that make an evaluation give the env's own rewards, as a recording needs."""


class _Episode(NamedTuple):
    steps: list[Step]
    actions: list[Nest]


def record_with(evaluation: Evaluation, name: str) -> dict[str, Any]:
    """Run the evaluation and save the dataset `name`. The result also has the `folder`."""
    minari = require("minari", "Recording")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(name)
    except (ValueError, TypeError):
        raise ConfigError(
            f"{name} is not a Minari id. Write one like cartpole/expert-v0."
        ) from None
    if (folder := Path(minari.storage.get_dataset_path(name))).exists():
        raise ConfigError(f"{folder} exists, and is never overwritten. Raise the id's version.")
    plan, episodes = evaluation.plan, list[_Episode]()
    spec, spaces = plan.spec, plan.spec.model.spaces
    if spec.source.text:
        raise ConfigError("A Minari dataset holds no conversations. Save them from your Loop.")
    if not issubclass(spec.loop.cls, Loop):
        name = spec.source.name
        if spec.source.agents:
            raise ConfigError(f"A Minari dataset is of one agent, but {name} has several.")
        raise ConfigError(
            f"{name} is a vector env, and cannot be recorded. Add env.backend=gymnasium."
        )
    try:
        for space in spaces:
            minari.serialization.serialize_space(space)
    except NotImplementedError as error:
        raise ConfigError(
            f"Minari cannot store the spaces of {spec.source.name}: {error}"
        ) from None
    spec.loop = spec.loop._replace(cls=_recording(spec.loop.cls, episodes))
    env = plan.config.env
    bare = EnvConfig(id=env.id, clip_reward=False)
    plain = env == bare and not spec.source.backend.atari  # Its id would remake it.
    with (
        evaluation.tracked("recording") as result,
        warnings.catch_warnings(action="ignore"),  # It asks for an author and a link.
    ):
        minari.create_dataset_from_buffers(
            name,
            [_buffer(minari, spaces, *episode) for episode in episodes if episode.actions],
            env=plan.config.env.id if plain else None,
            algorithm_name=plan.algorithm.__name__,
            description=f"{plan.name}, after {result['env_steps']:,} steps of training.",
            observation_space=spaces.observation,
            action_space=spaces.action,
            jpeg_encoding=False,
        )
        lineage.keep_dataset(folder, evaluation.folder)
    return result | {"folder": str(folder)}


def _recording(loop: Any, episodes: list[_Episode]) -> type:
    """Subclass a Loop so that it adds the env's own steps and actions to `episodes`."""

    class Recording(loop):
        async def reset(self, options: Any = None) -> Step:
            step = await super().reset(options)
            self._recorded = _Episode([_copy(step)], [])
            episodes.append(self._recorded)
            return step

        async def step(self, action: Nest) -> Step:
            given = copy.deepcopy(action)
            step = await super().step(action)  # First, since the Loop may catch its error.
            self._recorded.actions.append(given)
            self._recorded.steps.append(_copy(step))
            return step

    return Recording


def _copy(step: Step) -> Step:
    info = {key: x for key, x in step.info.items() if key == masks.KEY}
    return copy.deepcopy(step._replace(info=info))


def _buffer(minari: ModuleType, spaces: Spaces, steps: list[Step], actions: list[Nest]) -> object:
    steps[-1] = steps[-1]._replace(truncated=steps[-1].truncated or not steps[-1].terminated)
    obs, rewards, terminated, truncated, _ = zip(*steps, strict=True)
    infos = None
    if steps[0].info:
        infos = {masks.KEY: np.array([masks.read_final(None, x.info, spaces) for x in steps])}
    return minari.data_collector.EpisodeBuffer(
        observations=stack([in_use(spaces.observation, x) for x in obs]),
        actions=stack(actions),
        rewards=list(rewards[1:]),
        terminations=list(terminated[1:]),
        truncations=list(truncated[1:]),
        infos=infos,
    )

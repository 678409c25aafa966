"""Finds and checks the Minari dataset of `algo.dataset`, and reads it into a replay `Buffer`."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict

from asyncrl.data import Nest, leaves, length, map_nest, take
from asyncrl.envs import contract, masks
from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError, suggest
from asyncrl.extras import require
from asyncrl.models.actions import ToEnv
from asyncrl.replay import Buffer
from asyncrl.runs.files import absolute
from asyncrl.spaces import SomeKeys, Spaces, as_nest


def find_dataset(name: str | None) -> Path:
    """The folder that holds the dataset, given its id or a path."""
    minari = require("minari", "algo.dataset")
    if name is None:
        raise ConfigError("Set algo.dataset to a Minari dataset. `asyncrl record` makes one.")
    home = minari.storage.get_dataset_path("")
    for folder in (absolute(name) / "data", absolute(name), Path(home, name, "data")):
        if (folder / "metadata.json").is_file():
            return folder
    known = [str(x.parents[1].relative_to(home)) for x in Path(home).rglob("data/metadata.json")]
    raise ConfigError(
        f"There is no Minari dataset {name} in {home}, and no such folder. "
        f"{suggest(name, known) if known else ''} To fetch a public one: minari download ID"
    )


def open_dataset(name: str | None, spaces: Spaces, env: str) -> Any:
    folder = find_dataset(name)
    try:
        dataset = require("minari", "algo.dataset").MinariDataset(folder)
    except (ValueError, KeyError, OSError, AssertionError) as error:
        raise ConfigError(f"Minari cannot read the dataset {name}: {error!r}") from None
    theirs = dataset.observation_space, dataset.action_space
    if isinstance(spaces.observation, SomeKeys) and isinstance(theirs[0], Dict):
        theirs = SomeKeys(theirs[0], spaces.observation.spaces), theirs[1]
    for field, found, wanted in zip(Spaces._fields, theirs, spaces, strict=True):
        if found != wanted:
            raise ConfigError(
                f"The dataset {name} has the {field} space {found}, but {env} has {wanted}. "
                "Choose the env, and the preprocessing, that it was recorded with."
            )
    if not dataset.total_steps:
        raise ConfigError(f"The dataset {name} has no steps.")
    return dataset


def read_dataset(name: str, spaces: Spaces, source: EnvSource, **options: Any) -> Buffer:
    """Fill a buffer as if the run had played the episodes. `options` are passed to `Buffer`."""
    dataset, to_env = open_dataset(name, spaces, source.name), ToEnv(spaces.action)
    buffer = Buffer(dataset.total_steps, **options)
    beyond = 0
    for episode in filter(len, dataset.iterate_episodes()):
        try:
            steps = _steps(episode, spaces, source)
            action, count = _within_bounds(steps["action"], spaces)
            buffer.insert(take(steps | {"action": to_env.inverse(action)}, np.s_[:, None]))
        except (contract.Breach, ValueError) as error:
            raise ConfigError(f"Episode {episode.id} of {name}: {error}") from None
        beyond += count
    if beyond:
        warnings.warn(
            f"{beyond:,} of the {dataset.total_steps:,} actions in {name} are beyond the bounds of "
            f"{spaces.action}, so they count as the nearest action within them. If the env does "
            "not clip its actions, widen its action space.",
            stacklevel=1,
        )
    return buffer


def _within_bounds(action: Nest, spaces: Spaces) -> tuple[Nest, int]:
    """Clip an episode's actions to their bounds, and count the steps at which that changes them."""
    clipped = map_nest(
        lambda space, x: x.clip(space.low, space.high) if isinstance(space, Box) else x,
        as_nest(spaces.action),
        action,
    )
    moved = map_nest(lambda x, y: (x != y).reshape(len(x), -1).any(1), action, clipped)
    return clipped, int(np.any([rows for _, rows in leaves(moved)], axis=0).sum())


def _steps(episode: Any, spaces: Spaces, source: EnvSource) -> dict[str, Nest]:
    time = len(episode)
    obs = contract.reader(spaces.observation, "obs", (time + 1,))(episode.observations)
    action = contract.reader(spaces.action, "action", (time,))(episode.actions)
    steps = {
        "obs": take(obs, np.s_[:-1]),
        "action": action,
        "reward": source.shape_reward(np.asarray(episode.rewards)).astype(np.float32),
        "next_obs": take(obs, np.s_[1:]),
        "terminated": np.asarray(episode.terminations, bool),
        "truncated": np.array(episode.truncations, bool),
        "episode_step": np.arange(time),
    }
    # An episode that just stops counts as truncated, or it could lead on into the next one.
    steps["truncated"][-1] |= not steps["terminated"][-1]
    if source.config.action_mask and (mask := masks.find(obs, episode.infos)) is not None:
        if length(mask) != time + 1:
            raise ValueError(
                f"it has {length(mask)} action masks for {time + 1} observations. Record that of "
                "the reset too, or to ignore them, set env.action_mask=false."
            )
        legal = masks.read_logged(mask, spaces, (time + 1,))
        steps |= {masks.KEY: legal[:-1], f"next_{masks.KEY}": legal[1:]}
    return steps

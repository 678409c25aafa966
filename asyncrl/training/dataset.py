"""A Minari dataset as what a run trains on."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncrl import seeds
from asyncrl.data import take
from asyncrl.envs import contract, masks
from asyncrl.errors import ConfigError, suggest
from asyncrl.extras import require
from asyncrl.models.actions import ToEnv
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.replay.buffer import Buffer
from asyncrl.runs.run import absolute
from asyncrl.spaces import Spaces

if TYPE_CHECKING:
    from asyncrl.training.stage import Stage

_UPDATES_PER_ROUND = 16


def find_dataset(name: str | None) -> Path:
    """The folder that Minari reads."""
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
    for field, found, wanted in zip(Spaces._fields, theirs, spaces, strict=True):
        if found != wanted:
            raise ConfigError(
                f"The dataset {name} has the {field} space {found}, but {env} has {wanted}. "
                "Choose the env, and the preprocessing, that it was recorded with."
            )
    if not dataset.total_steps:
        raise ConfigError(f"The dataset {name} has no steps.")
    return dataset


class DatasetIntake:
    """It stands in for the actors: each round is a fresh sample of the whole dataset."""

    def __init__(self, stage: "Stage") -> None:
        plan, progress = stage.plan, stage.progress
        self._algo, self._spaces = plan.config.algo, plan.scene.model.spaces
        self._seeks_mask = plan.config.env.action_mask
        self._to_env = ToEnv(self._spaces.action)
        dataset = open_dataset(self._algo.dataset, self._spaces, plan.scene.source.name)
        seed = seeds.derive(plan.config.seed, "dataset", progress.env_steps)
        self._buffer = Buffer(dataset.total_steps, gamma=self._algo.gamma, seed=seed)
        for episode in filter(len, dataset.iterate_episodes()):
            try:
                self._buffer.insert(take(self._steps(episode), np.s_[:, None]))
            except (contract.Breach, ValueError) as error:
                raise ConfigError(
                    f"Episode {episode.id} of {self._algo.dataset}: {error}"
                ) from None

    async def wait_for_actors(self) -> None:
        pass

    async def take(self) -> dict[str, Any]:
        batch = self._buffer.sample(_UPDATES_PER_ROUND, self._algo.batch_size)
        nothing: Any = {"episodes": [], "metrics": {}, "actor_seconds": {}}
        return {"batches": {DEFAULT_MODULE: batch}, "env_steps": batch.reward.size} | nothing

    async def advance(self) -> None:
        pass

    def _steps(self, episode: Any) -> dict[str, Any]:
        spaces, time = self._spaces, len(episode)
        obs = contract.reader(spaces.observation, "obs", (time + 1,))(episode.observations)
        action = contract.reader(spaces.action, "action", (time,))(episode.actions)
        steps = {
            "obs": take(obs, np.s_[:-1]),
            "action": self._to_env.inverse(action),
            "reward": np.asarray(episode.rewards, np.float32),
            "next_obs": take(obs, np.s_[1:]),
            "terminated": np.asarray(episode.terminations, bool),
            "truncated": np.asarray(episode.truncations, bool),
        }
        if self._seeks_mask and masks.find(obs, episode.infos) is not None:
            legal = masks.read_final(obs, episode.infos, spaces, (time + 1,))
            steps |= {masks.KEY: legal[:-1], f"next_{masks.KEY}": legal[1:]}
        return steps

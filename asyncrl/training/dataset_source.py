"""A dataset in place of actors: each round is a fresh sample of the whole of it."""

from typing import Any

import numpy as np

from asyncrl import seeds
from asyncrl.config.dataset import open_dataset
from asyncrl.data import take
from asyncrl.envs import contract, masks
from asyncrl.errors import ConfigError
from asyncrl.models.actions import ToEnv
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.replay import Replay
from asyncrl.training.attempt import Attempt

_UPDATES_PER_ROUND = 16


class DatasetSource:
    def __init__(self, attempt: Attempt) -> None:
        plan, progress = attempt.plan, attempt.progress
        self._algo, self._spaces = plan.config.algo, plan.spec.model.spaces
        self._seeks_mask = plan.config.env.action_mask
        self._to_env = ToEnv(self._spaces.action)
        dataset = open_dataset(self._algo.dataset, self._spaces, plan.spec.source.name)
        seed = seeds.derive(plan.config.seed, "dataset", progress.env_steps)
        self._replay = Replay(dataset.total_steps, gamma=self._algo.gamma, seed=seed)
        for episode in filter(len, dataset.iterate_episodes()):
            try:
                self._replay.buffer.insert(take(self._steps(episode), np.s_[:, None]))
            except (contract.Breach, ValueError) as error:
                raise ConfigError(
                    f"Episode {episode.id} of {self._algo.dataset}: {error}"
                ) from None

    async def wait_for_actors(self) -> None:
        pass

    async def take(self) -> dict[str, Any]:
        batch = await self._replay.sample(self._algo.batch_size, count=_UPDATES_PER_ROUND)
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

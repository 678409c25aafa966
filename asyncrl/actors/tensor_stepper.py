"""The stepper behind a VectorLoop that runs in the learner's process, on an env of tensors.

No step waits for the device. Rewards and flags reach the host once a fragment, to count episodes.
"""

import functools
import operator
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.stepper import Options
from asyncrl.actors.vector_env import Phases, Scores
from asyncrl.compute.transfers import download
from asyncrl.data import Nest, Step, map_nest
from asyncrl.envs import info as infos
from asyncrl.envs.tensors import TensorEnv, where_rows
from asyncrl.errors import EnvError
from asyncrl.records import Episode
from asyncrl.rpc.worker import OwnLoop
from asyncrl.tally import Tally


class TensorStepper:
    def __init__(self, spec: ActorSpec, env: TensorEnv, seed: int) -> None:
        self.tally, self.seconds, self.resets_on_step = Tally(), 0.0, env.resets_on_step
        self.ends: list[Tensor] = []
        """For each step, the envs whose next `act` starts afresh. The agent empties this."""
        self._spec, self._env, self._seed = spec, env, seed
        self._own_loop, self._phases = OwnLoop(), Phases()
        self._scores = Scores(width := env.env.num_envs)
        self._none = self._resetting = torch.zeros(width, dtype=torch.bool, device=env.device)
        self._uncounted: list[tuple[Tensor, Tensor, Tensor]] = []
        """Of each step: the env's own rewards, the envs that only reset, and those that ended."""
        self._infos: list[dict[str, Tensor]] = []

    async def reset(self, seed: int | None, options: Options) -> Step:
        self._phases.enter("reset")
        seed = self._seed if seed is None else operator.index(seed)
        obs, info = self._own_loop.call(self._env.reset, seed, options)
        return Step(obs, self._none.float(), self._none.clone(), self._none.clone(), info)

    async def step(self, action: Nest) -> Step:
        self._phases.enter("step")
        began, idle = perf_counter(), self._resetting
        result = self._own_loop.call(self._env.step, action)
        self._first, reward, terminated, truncated, info, self._final = result
        self.seconds += perf_counter() - began
        if self.resets_on_step:
            reward = reward.masked_fill(idle, 0)
            terminated, truncated = terminated & ~idle, truncated & ~idle
        self._over = terminated | truncated
        self.ends.append(self._over | idle if self.resets_on_step else self._over)
        self._uncounted.append((reward, idle, self._over))
        keys = infos.keys_in(info, self._spec.info_keys)
        self._infos.append(infos.read_tensors(info, keys, reward) if keys else {})
        shaped = self._spec.source.shape_reward(reward)
        return Step(self._final, shaped, terminated, truncated, info)

    async def restart(self, step: Step) -> Step:
        self._phases.enter("restart")
        if not self.resets_on_step:
            obs = self._first
            if step.obs is not self._final:  # The Loop has changed it.
                obs = map_nest(functools.partial(where_rows, self._over), obs, step.obs)
            return Step(obs, step.reward, self._none, self._none, step.info)
        waiting = self._resetting = self._over
        terminated = step.terminated & waiting
        return Step(step.obs, step.reward, terminated, waiting & ~terminated, step.info)

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call."""
        steps, self._uncounted, infos_of, self._infos = self._uncounted, [], self._infos, []
        if not steps:
            return []
        nothing = torch.full_like(steps[0][0], torch.nan)
        keys = {key for each in infos_of for key in each}
        columns = {key: torch.stack([x.get(key, nothing) for x in infos_of]) for key in keys}
        stacked = map_nest(lambda *each: torch.stack(each), *steps)
        (rewards, idle, over), columns = map_nest(Tensor.numpy, download((stacked, columns)))
        if not np.isfinite(rewards).all():
            raise EnvError(
                f"{self._spec.source.name}: reward is NaN or infinite, but must be finite."
            )
        episodes = []
        for t, reward in enumerate(rewards):
            for row, episode in self._scores.add(reward, ~idle[t], over[t]):
                last = {key: x[t, row] for key, x in columns.items()}
                episodes.append(
                    episode._replace(info=infos.read(last, list(last))) if last else episode
                )
        return episodes

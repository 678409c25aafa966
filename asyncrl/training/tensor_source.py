"""An env of tensors in place of actors: the learner steps it with its own model, on its device."""

from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl import seeds
from asyncrl.compute import devices
from asyncrl.compute.transfers import download
from asyncrl.data import Batch, Nest, leaves, map_nest
from asyncrl.envs import masks
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.changes import ChangeLog
from asyncrl.envs.info import keys_in, read, read_tensors
from asyncrl.envs.tensors import TensorEnv, where_rows
from asyncrl.envs.wrapper_state import WrapperState
from asyncrl.errors import EnvError
from asyncrl.models.inference import Inference
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.models.modes import in_mode
from asyncrl.replay.fragments import Episode, make_episode
from asyncrl.rpc.worker import offload
from asyncrl.spaces import as_nest, in_use
from asyncrl.training.attempt import Attempt


class TensorSource:
    """Only rewards and flags reach the host, once for each fragment, to count episodes."""

    def __init__(
        self, attempt: Attempt, learner: Any, wrappers: dict[int, Any], changes: ChangeLog
    ) -> None:
        """`wrappers` is what those of an earlier run had learned."""
        self._plan = plan = attempt.plan
        self._learner, self._progress, self._seed = learner, attempt.progress, attempt.seed
        self._source, self._device, width = plan.spec.source, learner.device, plan.width
        self._model = model = learner.modules[DEFAULT_MODULE]
        seed = seeds.derive(attempt.seed, "env")
        self._whole, _ = self._source.make(EnvRequest(0, width, seed))
        self._env: TensorEnv = self._whole.tensors
        self.wrappers = WrapperState(self._whole)
        for state in list(wrappers.values())[:1]:
            for change in changes.before(self.wrappers, state):
                change.make(self._whole)
            self.wrappers.load_state_dict(state, training=not model.config.freeze)
        self._changes = changes
        self._catch_up()
        self._infos: list[dict[str, Tensor]] = []
        """The chosen keys at each step of the fragment in hand."""
        options: Any = {"compile": plan.compiling.acting, "precision": plan.precision}
        with in_mode(False, model):
            self._inference = Inference(model, str(self._device), **options)
        self._inputs = self._seen(*self._env.reset(seed))
        self._numbers = torch.arange(width, device=self._device)
        if model.state_size:
            self._inputs.state = torch.zeros(width, model.state_size, device=self._device)
        if plan.spec.model.algo:
            self._inputs |= {"env": self._numbers, "episode_step": self._numbers * 0}
        self._resetting = torch.zeros(width, dtype=torch.bool, device=self._device)
        self._returns, self._lengths = np.zeros(width), np.zeros(width, int)
        self._seconds = {"env": 0.0, "inference": 0.0, "compiling": 0.0}

    async def wait_for_actors(self) -> None:
        pass

    async def take(self) -> dict[str, Any]:
        return await offload(self._collect)

    async def advance(self) -> None:
        pass

    async def close(self) -> None:
        await offload(self._whole.close)

    def _catch_up(self) -> None:
        for change in self._changes.due(self.wrappers, self._progress.version):
            change.make(self._whole)

    def _collect(self) -> dict[str, Any]:
        plan, fragments, episodes, count = self._plan, [], list[Episode](), 0
        seeds.seed_torch(seeds.derive(self._seed, "acting", self._progress.version), self._device)
        placed = devices.using(self._device, plan.precision)
        with placed, torch.no_grad(), in_mode(False, self._model):
            self._catch_up()
            for _ in range(plan.fragments_per_batch):
                steps = [self._step() for _ in range(plan.config.algo.rollout)]
                fragments.append(fragment := Batch(map_nest(lambda *x: torch.stack(x), *steps)))
                count += self._score(fragment, episodes)
            batch = Batch(map_nest(lambda *x: torch.cat(x, 1) if x[1:] else x[0], *fragments))
            batch.reward = self._source.shape_reward(batch.reward)
            batch.env = self._numbers.repeat(len(fragments)).expand_as(batch.reward)
            batch.version = torch.full_like(batch.env, self._progress.version)
        compiling = self._seconds["compiling"] = self._inference.compile_seconds
        seconds = self._seconds | {"inference": self._seconds["inference"] - compiling}
        taken = {"batches": {DEFAULT_MODULE: batch}, "env_steps": count, "episodes": episodes}
        return taken | {"metrics": {}, "actor_seconds": {"learner": seconds}}

    def _step(self) -> dict[str, Nest]:
        inputs, idle, began = self._inputs, self._resetting, perf_counter()
        outputs = self._inference.on_device(inputs)
        self._seconds["inference"] += (acted := perf_counter()) - began
        obs, *result, info, final = self._env.step(outputs.pop("env_action"))
        self._seconds["env"] += perf_counter() - acted
        reward, terminated, truncated = (x.to(self._device) for x in result)
        keys = keys_in(info, self._plan.spec.info_keys)
        self._infos.append(read_tensors(info, keys, reward) if keys else {})
        step: dict[str, Nest] = {
            key: outputs.pop(key) for key in ("action", "log_prob") if key in outputs
        }
        self._inputs, done = Batch(inputs, **self._seen(obs, info)), terminated | truncated
        step |= inputs | {"next_obs": self._placed(final)}
        if masks.KEY in inputs:  # That of a final observation is not known.
            step[f"next_{masks.KEY}"] = self._inputs[masks.KEY] | done[:, None]
        if "state" in inputs:
            step["next_state"] = state = outputs.pop("next_state")
            self._inputs.state = where_rows(done | idle, torch.zeros_like(state), state)
        if "episode_step" in inputs:
            self._inputs.episode_step = (inputs.episode_step + 1) * ~(done | idle)
        if self._env.resets_on_step:
            step["valid"], self._resetting = ~idle, done & ~idle
            reward, terminated = reward.masked_fill(idle, 0), terminated & ~idle
        flags = {"terminated": terminated, "truncated": truncated | idle}
        return step | flags | {"reward": reward, "extras": outputs}

    def _seen(self, obs: Nest, info: Any) -> Batch:
        seen = Batch(obs=self._placed(obs))
        if self._source.config.action_mask and (mask := masks.find(obs, info)) is not None:
            seen[masks.KEY] = mask.to(self._device).flatten(1) != 0
        return seen

    def _placed(self, obs: Nest) -> Nest:
        def checked(space: Any, x: Tensor) -> Tensor:
            if x.shape != (wanted := (self._plan.width, *space.shape)):
                raise EnvError(
                    f"{self._source.name}: obs has shape {tuple(x.shape)}, but a row of its space "
                    f"for each env is {wanted}."
                )
            return x.to(self._device)

        space = self._model.observation_space
        return map_nest(checked, as_nest(space), in_use(space, obs))

    def _score(self, fragment: Batch, episodes: list[Episode]) -> int:
        """Add the episodes that ended in it, and give the number of its steps."""
        fields = [x for key in ("reward", "obs", "next_obs") for x in leaves(fragment[key], key)]
        checks = torch.stack([x.isfinite().all() for _, x in fields])
        valid = fragment.get("valid", torch.ones_like(fragment.terminated))
        ends = (fragment.terminated | fragment.truncated) & valid
        finite, *columns = map(Tensor.numpy, download((checks, fragment.reward, valid, ends)))
        if not finite.all():
            path = fields[finite.argmin()][0]
            raise EnvError(f"{self._source.name}: {path} is NaN or infinite, but must be finite.")
        infos = self._take_infos(fragment.reward[0])
        for t, (reward, played, ended) in enumerate(zip(*columns, strict=True)):
            self._returns += reward
            self._lengths += played
            scores = zip(self._returns[ended].tolist(), self._lengths[ended].tolist(), strict=True)
            if infos:
                rows = ({key: x[t, row] for key, x in infos.items()} for row in ended.nonzero()[0])
                pairs = zip(scores, rows, strict=True)
                episodes += (make_episode(*score, read(row, list(row))) for score, row in pairs)
            else:
                episodes += scores
            self._returns[ended] = self._lengths[ended] = 0
        return int(columns[1].sum())

    def _take_infos(self, like: Tensor) -> dict[str, np.ndarray]:
        """As `[time, env]`."""
        steps, self._infos, none = self._infos, [], torch.full_like(like, torch.nan)
        keys = {key for step in steps for key in step}
        return {k: torch.stack([x.get(k, none) for x in steps]).numpy(force=True) for k in keys}

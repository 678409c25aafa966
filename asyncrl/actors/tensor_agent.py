"""The agent behind a VectorLoop that runs in the learner's process, on an env of tensors.

It acts with the learner's own model, and keeps each step as tensors on the model's device. Whatever
would make a step wait for the device, such as a check of its values, is put off to `take_fragment`.
"""

import functools
import operator
from collections.abc import Awaitable, Callable
from time import perf_counter

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from numpy.typing import ArrayLike
from torch import Tensor

from asyncrl.actors.call_order import CallOrder
from asyncrl.actors.questions import check_question
from asyncrl.actors.rollout_buffer import refuse_changed_action
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.vector_env import rows_that_differ
from asyncrl.compute.transfers import download, upload
from asyncrl.data import Batch, Nest, Step, leaves, map_nest
from asyncrl.envs import masks
from asyncrl.envs.tensors import TensorEnv, where_rows
from asyncrl.errors import EnvError
from asyncrl.internals import tensor_version
from asyncrl.models.inference import Inference
from asyncrl.spaces import as_nest, choices, in_use


class TensorAgent(CallOrder):
    def __init__(
        self,
        spec: ActorSpec,
        inference: Inference,
        env: TensorEnv,
        pause: Callable[[], Awaitable[None]],
    ) -> None:
        """`pause` returns once `take_fragment` has been called and the next fragment may start."""
        super().__init__(spec, training=True)
        self.seconds = 0.0
        self._inference, self._env, self._pause = inference, env, pause
        self._device = inference.device
        self._width, self._spaces = env.env.num_envs, as_nest(spec.model.spaces.observation)
        self._envs = torch.arange(self._width, device=self._device)
        self._memory: dict[str, Tensor] = {}
        """The recurrent state and the step count that the next `act` gets."""
        if size := spec.model.state_size:
            self._memory["state"] = torch.zeros(self._width, size, device=self._device)
        if spec.model.algo:
            self._memory["episode_step"] = self._envs * 0
        self._steps: list[Batch] = []
        self._noted = Batch()
        """The inputs and the outputs of the latest `act`."""
        self._issued: Nest = None
        self._ends: list[Tensor] = []
        """For each step of the envs since the last `act` or `observe`, the envs that ended."""
        self._from_store = self._looks_ahead = self._skips = False
        """Whether `store` gave the last step, and whether the Loop has ever left an act unobserved
        or stepped the envs between an `observe` and the next `act`."""
        self._checks: list[tuple[str, Tensor]] = []

    async def observe(
        self, action: Nest, step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        shown, noted = self._begin_observe(step), self._noted
        if action is not self._issued or map_nest(tensor_version, action) != self._issued_version:
            self._replace_action(noted, action)
        if self._from_store:
            self._cut_unless_followed_by(noted)
        elif self._steps and self._skips:
            self._lead_to(noted)
        if "state" in self._memory:
            self._memory["state"] = noted.next_state
        if "episode_step" in self._memory:
            self._memory["episode_step"] = noted.episode_step + 1
        self._clear_ended(truncating=False)
        self._keep(noted, shown, step, extras or {})

    async def query(self, method: str, inputs: dict[str, Nest], policy: str | None = None) -> Nest:
        check_question(self._spec.model.cls, method, inputs)
        if policy not in (None, *self._spec.models):
            raise ValueError(f"agent.query got policy={policy!r}, but the run has only one.")
        if not self._skips:  # Or a full fragment still needs the next act's observation.
            await self._make_room()
        state = {"state": self._memory["state"]} if "state" in self._memory else {}
        rows = Batch(state | map_nest(self._tensor, inputs))
        return self._for_env(self._inference.on_device(method, rows))

    def forget(self, rows: Tensor) -> None:
        """Called after each step, with the envs whose next `act` starts afresh."""
        self._ends.append(rows)
        self.note_vector_step()

    def take_fragment(self) -> Batch:
        """The steps so far, as `[time, env]`."""
        steps, self._steps, checks, self._checks = self._steps, [], self._checks, []
        try:
            batch = Batch(map_nest(lambda *each: torch.stack(each), *steps))
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"Every step must have extras of the same form: {error}") from None
        batch.env = self._envs.expand_as(batch.reward)
        for key in ("reward", "obs", "next_obs"):
            for path, x in leaves(batch[key], key):
                checks.append(
                    (f"{path} is NaN or infinite, but must be finite", x.isfinite().all())
                )
        passed = download(torch.stack([holds for _, holds in checks])).tolist()
        if not all(passed):
            raise EnvError(f"{self._spec.source.name}: {checks[passed.index(False)][0]}.")
        return batch

    async def _act(self, step: Step) -> Nest:
        self._looks_ahead |= self._begin_act()
        self._skips |= bool(self._ends)
        self._clear_ended(truncating=True)
        noted = self._inputs(step)
        if len(self._steps) == self._spec.rollout:
            if self._skips and not (self._looks_ahead or self._from_store):
                self._lead_to(noted)
            await self._make_room()
        began, outputs = perf_counter(), self._inference.on_device("act", noted)
        self._issued = self._for_env(outputs.pop("env_action"))
        self._issued_version = map_nest(tensor_version, self._issued)
        noted |= {k: outputs.pop(k) for k in ("action", "log_prob", "next_state") if k in outputs}
        self._acted, self._noted = step, Batch(noted, extras=outputs)
        self.seconds += perf_counter() - began
        return self._issued

    async def _store(self, step: Step, action: Nest, next_step: Step, extras: Nest) -> None:
        self._begin_store(step, next_step)
        self._noted, self._issued = Batch(self._inputs(step), extras={}), None
        self._cut_unless_followed_by(self._noted)
        await self._make_room()
        await self.observe(action, next_step, extras)
        self._from_store = True

    def _for_env(self, outputs: Nest) -> Nest:
        there = self._env.device
        return outputs if there == self._device else map_nest(lambda x: x.to(there), outputs)

    def _lead_to(self, noted: Batch) -> None:
        """The Loop steps without the agent, so its last step leads to this act's observation."""
        last = self._steps[-1]
        ended = last.terminated | last.truncated
        for key in noted.keys() & {"obs", masks.KEY}:
            pair = last[f"next_{key}"], noted[key]
            last[f"next_{key}"] = map_nest(functools.partial(where_rows, ended), *pair)

    async def _make_room(self) -> None:
        while len(self._steps) == self._spec.rollout:
            await self._pause()

    def _inputs(self, step: Step) -> Batch:
        if not isinstance(step, Step):
            raise TypeError(f"The agent takes the whole Step, but got a {type(step).__name__}.")
        numbers = {"env": self._envs} if self._spec.model.algo else {}
        return Batch(self._seen(step), **self._memory, **numbers)

    def _seen(self, step: Step) -> dict[str, Nest]:
        """A checked copy of the step's observation, and of its mask if it has one."""

        def copied(space: Space[Nest], x: Tensor) -> Tensor:
            if x.shape != (wanted := (self._width, *(space.shape or ()))):
                raise EnvError(
                    f"{self._spec.source.name}: obs has shape {tuple(x.shape)}, but a row of its "
                    f"space for each env is {wanted}."
                )
            return self._copy(x)

        obs = in_use(self._inference.model.observation_space, step.obs)
        seen = {"obs": map_nest(copied, self._spaces, obs)}
        mask = masks.find(step.obs, step.info) if self._spec.source.config.action_mask else None
        return seen if mask is None else seen | {masks.KEY: mask.to(self._device).flatten(1) != 0}

    def _keep(self, noted: Batch, shown: Step, step: Step, extras: dict[str, Nest]) -> None:
        if shared := extras.keys() & noted.extras.keys():
            raise ValueError(
                f"The Loop's extras and the model's outputs both have {min(shared)!r}."
            )
        noted.extras |= map_nest(self._tensor, extras)
        noted.reward = self._tensor(step.reward).float()
        noted.terminated, noted.truncated = map(self._tensor, (step.terminated, step.truncated))
        if noted.reward.ndim != 1:
            raise ValueError(f"The agent needs one reward for each env, but got {step.reward!r}.")
        following = self._seen(step)
        noted.next_obs = following["obs"]
        if masks.KEY in noted:  # The mask of a final observation is not known.
            ended = noted.terminated | noted.truncated
            noted[f"next_{masks.KEY}"] = following[masks.KEY] | ended[:, None]
        if self._env.resets_on_step:  # An env that was shown as done has only been reset.
            idle = shown.done.to(self._device)
            noted.valid, noted.reward = ~idle, noted.reward.masked_fill(idle, 0)
            noted.truncated |= idle
        self._steps.append(noted)

    def _tensor(self, value: Nest) -> Tensor:
        """A copy on the device, which has a row for each env."""
        tensor = value if isinstance(value, Tensor) else torch.as_tensor(value)
        if not tensor.ndim or tensor.shape[0] != self._width:
            raise ValueError(
                f"The agent needs a row for each of {self._width} envs, but got {value!r:.80}."
            )
        return self._copy(tensor.float() if tensor.dtype is torch.float64 else tensor)

    def _copy(self, tensor: Tensor) -> Tensor:
        """The Loop may change its own in place."""
        tensor = tensor.detach() if tensor.requires_grad else tensor
        return (
            tensor.clone() if tensor.device == self._device else tensor.to(self._device, copy=True)
        )

    def _replace_action(self, noted: Batch, action: Nest) -> None:
        to_env, given = self._inference.model.to_env, map_nest(self._tensor, action)
        if not self._spec.off_policy:
            if rows_that_differ(to_env(noted.action), given).any():
                refuse_changed_action(action)
            return
        noted.action, space = to_env.inverse(given), self._spec.model.spaces.action
        for _, fits in leaves(map_nest(_contains, as_nest(space), given)):
            self._checks.append((f"the Loop stored an action that is not in {space}", fits))
        if masks.KEY in noted:
            parts = noted[masks.KEY].split(choices(space).tolist(), 1)  # type: ignore[arg-type]
            for legal, chosen in zip(parts, noted.action.reshape(self._width, -1).T, strict=True):
                allowed = legal.gather(1, chosen.clamp(0, legal.shape[1] - 1)[:, None])[:, 0]
                allowed |= ~legal.any(1)  # The env is only being reset.
                self._checks.append(
                    ("the Loop stored an action that its mask forbids", allowed.all())
                )

    def _clear_ended(self, truncating: bool) -> None:
        """Clear the memory of the envs whose episodes have ended since the last call.

        If no `observe` has told of those ends, the last stored step must not lead on across them.
        """
        ends, self._ends = self._ends, []
        if not (ends and (truncating or self._memory)):
            return
        ended = functools.reduce(operator.or_, ends).to(self._device)
        for key, x in self._memory.items():
            self._memory[key] = where_rows(ended, torch.zeros_like(x), x)
        if truncating and self._steps:
            self._steps[-1].truncated |= ended & ~self._steps[-1].terminated

    def _cut_unless_followed_by(self, noted: Batch) -> None:
        """Truncate the last stored step of each env in which it did not lead to this one."""
        self._from_store = False
        if self._steps:
            last = self._steps[-1]
            last.truncated |= rows_that_differ(last.next_obs, noted.obs) & ~last.terminated


def _contains(space: Space[Nest], rows: Tensor) -> Tensor:
    """Whether every row is in a space that has no others within it, as a bool on the device."""
    if rows.shape[1:] != space.shape:
        raise ValueError(f"The agent was given actions of shape {tuple(rows.shape)}, for {space}.")
    bounds: tuple[ArrayLike, ArrayLike] = 0, 1
    if isinstance(space, Box):
        bounds = space.low, space.high
    elif isinstance(space, Discrete | MultiDiscrete):
        bounds = space.start, space.start + choices(space).reshape(space.shape) - 1
    low, high = (upload(np.asarray(bound), rows.device) for bound in bounds)
    whole = isinstance(space, Box) or rows == rows.long()
    return ((low <= rows) & (rows <= high) & whole).all()

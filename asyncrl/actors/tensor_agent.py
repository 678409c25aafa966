"""The agent behind a VectorLoop that runs in the learner's process, on an env of tensors.

It acts with the learner's own model, and keeps each step as tensors on the model's device. Whatever
would make a step wait for the device, such as a check of its values, is put off to `take_fragment`.
"""

import functools
import operator
from collections.abc import Awaitable, Callable
from time import perf_counter

import torch
from gymnasium import Space
from torch import Tensor

from asyncrl.actors.agent import check_can_store, refuse_observe
from asyncrl.actors.questions import check_question
from asyncrl.actors.rollout_buffer import refuse_changed_action
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.tensor_stepper import TensorStepper
from asyncrl.actors.vector_env import rows_that_differ
from asyncrl.compute.transfers import download
from asyncrl.data import Batch, Nest, Step, leaves, map_nest
from asyncrl.envs import masks
from asyncrl.envs.tensors import where_rows
from asyncrl.errors import EnvError
from asyncrl.internals import tensor_version
from asyncrl.models.inference import Inference
from asyncrl.spaces import as_nest, in_use


class TensorAgent:
    deterministic = False

    def __init__(
        self,
        spec: ActorSpec,
        inference: Inference,
        envs: Tensor,
        stepper: TensorStepper,
        pause: Callable[[], Awaitable[None]],
    ) -> None:
        """`envs` has the envs' numbers, on the model's device.

        `pause` returns once `take_fragment` has been called and the next fragment may start.
        """
        self.seconds = 0.0
        self._spec, self._inference, self._envs = spec, inference, envs
        self._ends, self._resets_on_step = stepper.ends, stepper.resets_on_step
        self._pause, self._device = pause, envs.device
        self._memory: dict[str, Tensor] = {}
        """The recurrent state and the step count that the next `act` gets."""
        if size := spec.model.state_size:
            self._memory["state"] = torch.zeros(len(envs), size, device=envs.device)
        if spec.model.algo:
            self._memory["episode_step"] = envs * 0
        self._steps: list[Batch] = []
        self._acted: tuple[Step, Batch] | None = None
        """What the latest `act` was given and what it noted, until it is observed."""
        self._issued: Nest = None
        self._from_store = False
        self._checks: list[tuple[str, Tensor]] = []

    async def act(self, step: Step) -> Nest:
        await self._make_room()
        self._forget(truncating=True)
        began, noted = perf_counter(), self._inputs(step)
        outputs = self._inference.on_device("act", noted)
        self._issued = outputs.pop("env_action")
        self._issued_version = map_nest(tensor_version, self._issued)
        noted |= {k: outputs.pop(k) for k in ("action", "log_prob", "next_state") if k in outputs}
        self._acted = step, Batch(noted, extras=outputs)
        self.seconds += perf_counter() - began
        return self._issued

    async def observe(
        self, action: Nest, step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        if not self._acted or step is self._acted[0]:
            refuse_observe(self._acted)
        (shown, noted), self._acted = self._acted, None
        if action is not self._issued or map_nest(tensor_version, action) != self._issued_version:
            self._replace_action(noted, action)
        if self._from_store:
            self._cut_unless_followed_by(noted)
        if "state" in self._memory:
            self._memory["state"] = noted.next_state
        if "episode_step" in self._memory:
            self._memory["episode_step"] = noted.episode_step + 1
        self._forget(truncating=False)
        self._keep(noted, shown, step, extras or {})

    async def store(
        self, step: Step, action: Nest, next_step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        check_can_store(self._spec)
        await self._make_room()
        self._cut_unless_followed_by(noted := Batch(self._inputs(step), extras={}))
        self._acted, self._issued = (step, noted), None
        await self.observe(action, next_step, extras)
        self._from_store = True

    async def query(self, method: str, inputs: dict[str, Nest], policy: str | None = None) -> Nest:
        check_question(self._spec.model.cls, method, inputs)
        if policy not in (None, *self._spec.models):
            raise ValueError(f"agent.query got policy={policy!r}, but the run has only one.")
        await self._make_room()
        state = {"state": self._memory["state"]} if "state" in self._memory else {}
        return self._inference.on_device(method, Batch(state | map_nest(self._tensor, inputs)))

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
            if x.shape != (wanted := (len(self._envs), *(space.shape or ()))):
                raise EnvError(
                    f"{self._spec.source.name}: obs has shape {tuple(x.shape)}, but a row of its "
                    f"space for each env is {wanted}."
                )
            return x.to(self._device, copy=True)

        space = self._spec.model.spaces.observation
        seen = {"obs": map_nest(copied, as_nest(space), in_use(space, step.obs))}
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
        following = self._seen(step)
        noted.next_obs = following["obs"]
        if masks.KEY in noted:  # The mask of a final observation is not known.
            ended = noted.terminated | noted.truncated
            noted[f"next_{masks.KEY}"] = following[masks.KEY] | ended[:, None]
        if self._resets_on_step:  # An env that was shown as done has only been reset.
            idle = shown.done.to(self._device)
            noted.valid, noted.reward = ~idle, noted.reward.masked_fill(idle, 0)
            noted.truncated |= idle
        self._steps.append(noted)

    def _tensor(self, value: Nest) -> Tensor:
        """A copy on the device, which has a row for each env."""
        tensor = torch.as_tensor(value)
        if tensor.shape[:1] != self._envs.shape:
            raise ValueError(
                f"The agent needs a row for each of {len(self._envs)} envs, but got {value!r:.80}."
            )
        dtype = torch.float32 if tensor.dtype is torch.float64 else tensor.dtype
        return tensor.to(self._device, dtype, copy=True)

    def _replace_action(self, noted: Batch, action: Nest) -> None:
        to_env, given = self._inference.model.to_env, map_nest(self._tensor, action)
        if self._spec.off_policy:
            noted.action = to_env.inverse(given)
        pairs = leaves(map_nest(lambda *pair: list(pair), to_env(noted.action), given))
        same = torch.stack(
            [torch.isclose(x.float(), y.float(), atol=1e-5).all() for _, (x, y) in pairs]
        )
        if not self._spec.off_policy and not same.all():
            refuse_changed_action(action)
        self._checks.append(("the Loop stored an action that is not in the space", same.all()))

    def _forget(self, truncating: bool) -> None:
        """Clear the memory of the envs whose episodes have ended since the last call.

        If no `observe` has told of those ends, the last stored step must not lead on across them.
        """
        if not self._ends:
            return
        ended = functools.reduce(operator.or_, self._ends).to(self._device)
        self._ends.clear()
        for key, x in self._memory.items():
            self._memory[key] = where_rows(ended, torch.zeros_like(x), x)
        if truncating and self._steps:
            self._steps[-1].truncated |= ended & ~self._steps[-1].terminated

    def _cut_unless_followed_by(self, noted: Batch) -> None:
        """In each env where this step is not where the last stored one led, that is the last."""
        self._from_store = False
        if self._steps:
            last = self._steps[-1]
            last.truncated |= rows_that_differ(last.next_obs, noted.obs) & ~last.terminated

"""The kinds of `LoopRunner` for vector envs, for envs with several agents, and for text."""

import asyncio
import contextlib
import functools
import inspect
from typing import Any, NoReturn

import numpy as np
import torch

from asyncrl import seeds
from asyncrl.actors.agent import AgentCore, Place
from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.actors.groups import Groups
from asyncrl.actors.multi_agent_env import MultiAgent, MultiStepper
from asyncrl.actors.rollout_buffer import RaggedRolloutBuffer
from asyncrl.actors.runner import LoopRunner
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.stepper import Broken, Stepper
from asyncrl.actors.text_agent import TextAgent
from asyncrl.actors.text_client import TextClient
from asyncrl.actors.text_stepper import TextStepper
from asyncrl.actors.vector_env import VectorAgent, VectorStepper
from asyncrl.data import Nest, Step, map_nest
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.source import EnvSource
from asyncrl.envs.tensors import as_arrays
from asyncrl.errors import Unavailable
from asyncrl.launch.child import report_failure
from asyncrl.launch.heartbeat import excused
from asyncrl.loops import MultiAgentLoop, VectorLoop
from asyncrl.replay.conversations import GroupFormat
from asyncrl.replay.ragged import RaggedFormat
from asyncrl.rpc.tasks import together


def runner_for(env: EnvSource) -> type[LoopRunner]:
    """The kind that suits an env whose actions are numbers."""
    return MultiAgentRunner if env.agents else VectorRunner if env.vector else LoopRunner


class MultiAgentRunner(LoopRunner):
    loop_class, stepper_class = MultiAgentLoop, MultiStepper
    buffer_class, format = RaggedRolloutBuffer, RaggedFormat()

    def _make_agent(self, place: Place, sender: FragmentSender | None) -> AgentCore:
        return MultiAgent(self.opponents, self._spec, self.clients, place, sender)


class TextRunner(LoopRunner):
    stepper_class, agent_class, format = TextStepper, TextAgent, GroupFormat()

    def make_buffer(self, policy: str, actor: str, seed: int) -> Groups:
        judged = hasattr(self._spec.loop.cls, "score_group")
        return Groups(self._spec.rollout, seeds.derive(seed, actor), judged)

    async def train(self, number: int) -> None:
        """A Loop that has `score_group` also scores full groups, beside its episodes."""
        work = [super().train(number)]
        if score_group := getattr(self.loops[number], "score_group", None):
            groups = self.agents[number].groups
            work.append(groups.judge(score_group, self._spec.tool_timeout, self.tally))
        await together(*work)

    async def close(self) -> None:
        for client in self.clients.values():
            client.close()
        await super().close()

    def _connect(self, spec: ActorSpec, policy: str, model: object) -> TextClient:
        return TextClient(model, spec.model, self.stopwatch)


class VectorRunner(LoopRunner):
    loop_class, stepper_class, agent_class = VectorLoop, VectorStepper, VectorAgent

    async def train(self, number: int) -> NoReturn:
        """A VectorLoop has no episodes to return from, so evaluation runs it in this way too."""
        await self.agents[number].prepare()
        try:
            with contextlib.suppress(Broken):
                await self.loops[number].run()
            if caught := self.steppers[number].failure:
                raise caught
        except Exception as error:
            # Its envs keep in step, so the whole process is replaced.
            broken = self.steppers[number].owns(error) or isinstance(error, Unavailable)
            if self._faults and self._faults.budget and broken and report_failure(error):
                await asyncio.Event().wait()
            raise
        raise RuntimeError(f"{type(self.loops[number]).__name__}.run returned. It must go on.")

    def _place_of(self, env: int) -> Place:
        width, first = self._envs.step, env - self._envs.start
        return Place(env // width, range(env, env + width), slice(first, first + width))

    async def _make_envs(self, render: bool) -> None:
        envs = self._envs
        request = EnvRequest(envs.start, envs.step, self._env_seed(envs.start), render)
        with excused():
            pools = self.steppers[0].make_pools(request, len(envs))
        for stepper, pool, env in zip(self.steppers, pools, envs, strict=True):
            stepper.adopt(pool, env)

    def _parts_of_loop(self, agent: AgentCore, stepper: Stepper[Any]) -> dict[str, object]:
        device = self._spec.source.tensors
        if not device or self._spec.loop.cls is VectorLoop:
            return super()._parts_of_loop(agent, stepper)
        shown = {"agent": _InTensors(agent, device), "_stepper": _InTensors(stepper, device)}
        return {"env": stepper.env.env, **shown}

    def _env_seed(self, env: int) -> int:
        """A vector env counts on from its first env's seed, so each has the same at any width."""
        return seeds.derive(self._seed, "env") + env if self._training else super()._env_seed(env)


class _InTensors:
    """An agent or a stepper whose methods take and give tensors, though it works on arrays.

    A user's Loop for an env of tensors then sees the same here as in the learner's process.
    """

    def __init__(self, inner: object, device: str) -> None:
        self._inner, self._device = inner, device
        self._acted: tuple[Step, Step] | None = None
        """The step that the latest `act` got, in both forms, so that `observe` can refuse it."""

    def __getattr__(self, name: str) -> object:
        member = getattr(self._inner, name)

        async def call(*args: Nest, **kwargs: Nest) -> Nest:
            convert = functools.partial(self._arrays, name)
            result = await member(*map(convert, args), **{k: convert(x) for k, x in kwargs.items()})
            if isinstance(result, Step):
                result = result._replace(reward=result.reward.astype(np.float32))
                return Step(*map_nest(self._tensor, result))
            return map_nest(self._tensor, result)

        return call if inspect.iscoroutinefunction(member) else member

    def _arrays(self, method: str, value: Nest) -> Nest:
        if not isinstance(value, Step):
            return as_arrays(value)
        if method == "observe" and self._acted and value is self._acted[0]:
            return self._acted[1]
        converted = Step(*as_arrays(value))
        self._acted = (value, converted) if method == "act" else self._acted
        return converted

    def _tensor(self, value: object) -> object:
        is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        return torch.as_tensor(value, device=self._device) if is_numbers else value

"""The Loops of one process, with their envs."""

import asyncio
import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from asyncrl import seeds
from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.actors.inference_client import LocalInference, ServerInference
from asyncrl.actors.multi_agent_env import MultiAgent, MultiStepper
from asyncrl.actors.opponents import Opponents
from asyncrl.actors.single_env import SingleAgent, SingleStepper
from asyncrl.actors.spec import ActorSpec, Services
from asyncrl.actors.stepper import Broken
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.actors.text_env import TextAgent, TextClient
from asyncrl.actors.text_stepper import TextStepper
from asyncrl.actors.vector_env import VectorAgent, VectorStepper
from asyncrl.actors.watchdog import Watchdog
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.changes import ChangeLog
from asyncrl.envs.source import EnvSource
from asyncrl.errors import PartFailed, Unavailable
from asyncrl.launch.child import report_failure
from asyncrl.launch.heartbeat import excused
from asyncrl.loops.loop import Loop
from asyncrl.loops.multi_agent_loop import MultiAgentLoop
from asyncrl.loops.vector_loop import VectorLoop
from asyncrl.rpc import Handle
from asyncrl.rpc.tasks import together
from asyncrl.rpc.tracebacks import describe
from asyncrl.runs.faults import Faults, count_faults
from asyncrl.tally import Tally

_MOST_IDLE_EPISODES = 1000
"""More in a row than this, each with nothing to show, would be a hang."""

_KINDS: dict[type, Any] = {
    Loop: (SingleStepper, SingleAgent),
    VectorLoop: (VectorStepper, VectorAgent),
    MultiAgentLoop: (MultiStepper, MultiAgent),
}


def loop_kind(source: EnvSource) -> type:
    return MultiAgentLoop if source.agents else VectorLoop if source.vector else Loop


class LoopRunner:
    """`envs` has the number in the run of each Loop's first env, and its step is their width."""

    def __init__(
        self,
        spec: ActorSpec,
        envs: range,
        models: Mapping[str, Any],
        training: bool,
        faults: Faults | None = None,
        groups: int = 1,
    ) -> None:
        """`models` are by policy: each is one to act with here, or a model server's handle.

        Loops take turns at a server in so many `groups`.
        """
        self._faults = faults
        self.loops: list[Any] = []
        self.steppers: list[Any] = []
        self.tally = Tally()
        self.stopwatch = Stopwatch(len(envs))
        self.lanes: list[Any] = list(range(0, len(envs) * envs.step, envs.step))
        """Where each Loop's envs are among those of this process: an int, or a slice of rows."""
        if spec.source.vector:
            self.lanes = [slice(lane, lane + envs.step) for lane in self.lanes]
        self._spec, self._envs, self._training = spec, envs, training
        self._wrappers_learn = training and not spec.model.config.freeze
        self._watchdog: Watchdog | None = None
        self._groups = groups
        self.clients = {policy: self._connect(spec, policy, x) for policy, x in models.items()}
        self.opponents = Opponents(spec, self._connect)

    def _connect(self, spec: ActorSpec, policy: str, model: Any) -> Any:
        if spec.source.text:
            return TextClient(model, self.stopwatch)
        seats = spec.seats(policy)
        shared = spec, policy, self.numbers(seats), self.stopwatch, self._place
        if isinstance(model, Handle):
            return ServerInference(model, -(-len(self._envs) // self._groups) * seats, *shared)
        return LocalInference(model, *shared)

    def numbers(self, seats: int) -> range:
        """Of a policy's lanes in the run. With one seat, they are those of the envs."""
        envs = self._envs
        return range(envs.start * seats, (envs.start + len(envs) * envs.step) * seats)

    async def open(
        self, seed: int, sender: FragmentSender | None = None, render: bool = False
    ) -> None:
        """Make the envs and Loops, which store steps if there is a `sender`. The first can draw."""
        spec, envs, self._seed = self._spec, self._envs, seed
        kind, agent_kind = _KINDS[loop_kind(spec.source)]
        if spec.source.text:
            kind, agent_kind = TextStepper, TextAgent
        if spec.source.agents:
            agent_kind = functools.partial(agent_kind, self.opponents)
        agents = [agent_kind(spec, self.clients, lane, sender) for lane in self.lanes]
        self.steppers = [kind(spec, x, self._training, self.tally, self.stopwatch) for x in agents]
        if spec.source.vector:
            request = EnvRequest(envs.start, envs.step, self._env_seed(envs.start), render)
            with excused():
                pools = self.steppers[0].make_pools(request, len(envs))
            for stepper, pool, index in zip(self.steppers, pools, envs, strict=True):
                stepper.adopt(pool, index)
        else:
            requests = [EnvRequest(index, render=render and index == envs.start) for index in envs]
            await together(
                *(x.open(request) for x, request in zip(self.steppers, requests, strict=True))
            )
        for stepper, agent, index in zip(self.steppers, agents, envs, strict=True):
            stepper.seed = self._env_seed(index)
            loop = spec.loop.cls.__new__(spec.loop.cls)
            loop.env, loop.agent, loop._stepper = stepper.env, agent, stepper
            loop.services = Services(spec.services)
            loop.index, loop.training = index, self._training
            loop.np_random = np.random.default_rng(seeds.derive(seed, "loop", index))
            with excused():
                loop.__init__(**spec.loop.kwargs)
            self.loops.append(loop)
        if spec.timeout:
            self._watchdog = Watchdog(self.steppers, spec.timeout)

    async def load_wrappers(self, states: dict[int, Any]) -> None:
        """They are by env number. An env that has none takes another's."""
        for stepper, index, other in zip(
            self.steppers, self._envs, itertools.cycle(states.values())
        ):
            state = copy.deepcopy(states.get(index, other))
            await stepper.load_wrappers(state, self._wrappers_learn)

    def follow(self, changes: ChangeLog) -> None:
        for loop, stepper in zip(self.loops, self.steppers, strict=True):
            stepper.changes, loop.agent.on_version = changes, stepper.catch_up

    async def close(self) -> None:
        """Close every env, even if some raise."""
        if self._watchdog:
            self._watchdog.close()
        async with contextlib.AsyncExitStack() as stack:
            for stepper in self.steppers:
                stack.push_async_callback(stepper.close)

    async def play(
        self, number: int, progress: Callable[[], int], lacking: str, for_ever: bool = False
    ) -> None:
        """Run a Loop's episodes until `progress` changes. `lacking` is what it would then lack."""
        loop, stepper, before, idle = self.loops[number], self.steppers[number], progress(), 0
        while idle < _MOST_IDLE_EPISODES:
            try:
                with contextlib.suppress(Broken):  # Its cause is `stepper.failure`.
                    await stepper.run_episode(loop)
            except (Exception, SystemExit) as error:
                await self._recover(number, error)
            if caught := stepper.failure:
                await self._recover(number, caught)
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError  # The Loop has swallowed it.
            stepper.end_episode()
            loop.agent.start_episode()
            if progress() == before:
                idle += 1
                await asyncio.sleep(0)
            elif for_ever:
                before, idle = progress(), 0
            else:
                return
        raise RuntimeError(
            f"{type(loop).__name__}.run_episode returned {_MOST_IDLE_EPISODES} times in a row "
            f"without a call to {lacking}."
        )

    def _env_seed(self, index: int) -> int:
        """A vector env counts on from its first env's, so in training each has one at any width."""
        if self._spec.source.vector and self._training:
            return seeds.derive(self._seed, "env") + index
        return seeds.derive(self._seed, "env", index)

    def _place(self, lane: int | slice) -> str:
        return self.steppers[self.lanes.index(lane)].place()

    async def _recover(self, number: int, error: BaseException) -> None:
        """Drop a broken episode. Its steps are kept as truncated, and its score is not counted."""
        stepper, faults = self.steppers[number], self._faults
        own = stepper.owns(error)
        if not (faults and faults.budget and (own or isinstance(error, Unavailable))):
            raise error
        stepper.drop_episode()  # A service that died is its supervisor's fault to count.
        self.loops[number].agent.start_episode()
        limit, place = stepper.max_steps, f"env {stepper.request.number}"
        learned = stepper.wrappers.state_dict()
        while own:
            try:
                faults.spend(place, describe(error), "The env is rebuilt.")
            except PartFailed as spent:
                raise spent from None
            await stepper.discard()
            try:
                await stepper.open(stepper.request)
                await stepper.load_wrappers(learned, self._wrappers_learn)
                await stepper.catch_up()
            except Exception as again:
                error = again
                continue
            stepper.seed = seeds.derive(self._seed, place, count_faults(faults.run))
            self.loops[number].env, stepper.max_steps, own = stepper.env, limit, False

    async def run_vector(self, number: int) -> NoReturn:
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

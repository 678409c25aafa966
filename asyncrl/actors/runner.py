"""Makes and runs the Loops of one process, for an actor or an evaluator."""

import asyncio
import contextlib
import copy
import itertools
import warnings
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from asyncrl import seeds
from asyncrl.actors.agent import AgentCore, Place
from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.actors.inference_client import LocalInference, ServerInference
from asyncrl.actors.opponents import Opponents
from asyncrl.actors.rollout_buffer import Index, RolloutBuffer
from asyncrl.actors.single_env import SingleAgent, SingleStepper
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.stepper import Broken, Stepper
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.actors.watchdog import Watchdog
from asyncrl.construction import construct
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.changes import ChangeLog
from asyncrl.errors import PartFailed, Unavailable
from asyncrl.launch.heartbeat import excused
from asyncrl.loops.loop import BaseLoop, Loop
from asyncrl.replay.fragments import FragmentFormat
from asyncrl.rpc import Handle
from asyncrl.rpc.codec import record
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.services import Services
from asyncrl.rpc.tasks import together
from asyncrl.rpc.tracebacks import describe
from asyncrl.runs.faults import Faults, count_faults
from asyncrl.tally import Tally

_EPISODES_TO_WARN = 3
_MOST_IDLE_EPISODES = 1000
"""More in a row than this, each with nothing to show, would be a hang."""


@record
class SavedStates(NamedTuple):
    """What Loops and their envs' wrappers have in a checkpoint, by env number."""

    loops: dict[int, Any]
    wrappers: dict[int, Any]


def make_loop(spec: ActorSpec, index: int, seed: int, training: bool, /, **parts: object) -> Any:
    """The user's Loop for the env with that number. `parts` are its env, agent and stepper."""
    attributes = {"services": Services(spec.services), "algo": spec.algo, "training": training}
    attributes |= {
        "index": index,
        "np_random": np.random.default_rng(seeds.derive(seed, "loop", index)),
    }
    with excused():
        return construct(spec.loop.cls, attributes | parts, **spec.loop.kwargs)


class LoopRunner:
    """Runs Loops that each have one env with one agent. runners.py has the other kinds."""

    loop_class: ClassVar[type[BaseLoop]] = Loop
    """The stock Loop, which a user's must be a subclass of."""
    stepper_class: ClassVar[type[Stepper[Any]]] = SingleStepper
    agent_class: ClassVar[type[AgentCore]] = SingleAgent
    buffer_class: ClassVar[type[RolloutBuffer]] = RolloutBuffer
    format = FragmentFormat()
    """How the learner's side reads the fragments."""

    def __init__(
        self,
        spec: ActorSpec,
        envs: range,
        models: Mapping[str, Any],
        training: bool,
        faults: Faults | None = None,
        groups: int = 1,
    ) -> None:
        """`envs` has the number in the run of each Loop's first env, and its step is their width.

        `models` has each policy's `Inference`, or the handle of its model server. Loops take turns
        at a server in so many `groups`.
        """
        self.loops: list[Any] = []
        self.agents: list[Any] = []
        self.steppers: list[Any] = []
        self.tally, self.stopwatch, self.changes = Tally(), Stopwatch(len(envs)), ChangeLog()
        self._spec, self._envs, self._training = spec, envs, training
        self._faults, self._groups = faults, groups
        self._places = [self._place_of(env) for env in envs]
        self._wrappers_learn = training and not spec.model.config.freeze
        self._watchdog: Watchdog | None = None
        self.clients = {policy: self._connect(spec, policy, x) for policy, x in models.items()}
        self.opponents = Opponents(spec, self._connect)

    def make_buffer(self, policy: str, actor: str, seed: int) -> Any:
        """Where that policy's fragments are filled."""
        spec, numbers = self._spec, self._numbers(self._spec.seats(policy))
        spaces = spec.models[policy].spaces
        return self.buffer_class(spaces, spec.rollout, numbers, spec.source.vector, spec.off_policy)

    async def open(
        self, seed: int, sender: FragmentSender | None = None, render: bool = False
    ) -> None:
        """Make the envs and Loops, which store steps if there is a `sender`. The first can draw."""
        spec, self._seed = self._spec, seed
        self.agents = [self._make_agent(place, sender) for place in self._places]
        shared = self._training, self.tally, self.stopwatch
        self.steppers = [self.stepper_class(spec, agent, *shared) for agent in self.agents]
        await self._make_envs(render)
        for stepper, agent, env in zip(self.steppers, self.agents, self._envs, strict=True):
            stepper.seed, stepper.changes = self._env_seed(env), self.changes
            if sender and spec.has_callbacks:
                agent.on_version = stepper.catch_up
            parts = self._parts_of_loop(agent, stepper)
            self.loops.append(make_loop(spec, env, seed, self._training, **parts))
        if spec.timeout:
            self._watchdog = Watchdog(self.steppers, spec.timeout)

    def saved_states(self) -> SavedStates:
        steppers = dict(zip(self._envs, self.steppers, strict=True))
        return SavedStates(
            {loop.index: loop.state_dict() for loop in self.loops if has_state(type(loop))},
            {env: x.wrappers.state_dict() for env, x in steppers.items() if x.wrappers},
        )

    async def load(self, saved: SavedStates) -> None:
        """An env whose wrappers have no state of their own there takes that of another env."""
        for loop in self.loops:
            if loop.index in saved.loops:
                loop.load_state_dict(copy.deepcopy(saved.loops[loop.index]))
        others = itertools.cycle(saved.wrappers.values())
        for stepper, env, other in zip(self.steppers, self._envs, others, strict=False):
            state = copy.deepcopy(saved.wrappers.get(env, other))
            await stepper.load_wrappers(state, self._wrappers_learn)

    def train(self, number: int) -> Coroutine[None, None, None]:
        """Await it to run one of the Loops for ever. A frame of its own would slow every step."""
        agent, lacking = self.agents[number], "agent.observe or agent.store"
        return self.play(number, lambda: agent.stored, lacking, for_ever=True)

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
        """Run a Loop's episodes until `progress` changes. `lacking` names the call that does so."""
        loop, stepper, before, idle = self.loops[number], self.steppers[number], progress(), 0
        if for_ever:
            await self.agents[number].prepare()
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
            self.agents[number].start_episode()
            if progress() == before:
                idle += 1
                if for_ever and idle == _EPISODES_TO_WARN and stepper.steps and not progress():
                    message = (
                        f"{type(loop).__name__} has played {idle} episodes and stored no step."
                    )
                    warnings.warn(f"{message} It must await {lacking}.", stacklevel=1)
                await asyncio.sleep(0)
            elif for_ever:
                before, idle = progress(), 0
            else:
                return
        raise RuntimeError(
            f"{type(loop).__name__}.run_episode returned {_MOST_IDLE_EPISODES} times in a row "
            f"without a call to {lacking}."
        )

    def _place_of(self, env: int) -> Place:
        return Place(env, env, env - self._envs.start)

    def _connect(self, spec: ActorSpec, policy: str, model: Any) -> Any:
        seats = spec.seats(policy)
        shared = spec, policy, self._numbers(seats), self.stopwatch, self._name_env
        if isinstance(model, Handle):
            return ServerInference(model, -(-len(self._envs) // self._groups) * seats, *shared)
        return LocalInference(model, *shared)

    def _numbers(self, seats: int) -> range:
        """The numbers in the run of this process's seats. With one seat, they are the envs'."""
        envs = self._envs
        return range(envs.start * seats, (envs.start + len(envs) * envs.step) * seats)

    def _name_env(self, slot: Index) -> str:
        return self.steppers[[place.slot for place in self._places].index(slot)].place()

    def _make_agent(self, place: Place, sender: FragmentSender | None) -> AgentCore:
        return self.agent_class(self._spec, self.clients, place, sender)

    async def _make_envs(self, render: bool) -> None:
        requests = [EnvRequest(x, render=render and x == self._envs.start) for x in self._envs]
        await together(*(x.open(each) for x, each in zip(self.steppers, requests, strict=True)))

    def _parts_of_loop(self, agent: AgentCore, stepper: Stepper[Any]) -> dict[str, object]:
        return {"env": stepper.env, "agent": agent, "_stepper": stepper}

    def _env_seed(self, env: int) -> int:
        return seeds.derive(self._seed, "env", env)

    async def _recover(self, number: int, error: BaseException) -> None:
        """Drop a broken episode. Its steps are kept as truncated, and its score is not counted."""
        stepper, faults = self.steppers[number], self._faults
        own = stepper.owns(error)
        if not (faults and faults.budget and (own or isinstance(error, Unavailable))):
            raise error
        stepper.drop_episode()  # A service that died is its supervisor's fault to count.
        self.agents[number].start_episode()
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

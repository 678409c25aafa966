"""The Loops of one process, with their envs."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from asyncrl import seeds
from asyncrl.envs.backends import Order
from asyncrl.envs.source import EnvSource
from asyncrl.errors import PartFailed, Unavailable, suggest
from asyncrl.launch.child import report_failure
from asyncrl.launch.pulse import excused
from asyncrl.loops.agent import Agent, TrainingAgent
from asyncrl.loops.lineup import Lineup
from asyncrl.loops.loop import Loop
from asyncrl.loops.multi_agent import MultiAgent, TrainingMultiAgent
from asyncrl.loops.multi_agent_loop import MultiAgentLoop
from asyncrl.loops.multi_stepper import MultiStepper
from asyncrl.loops.stepper import Stepper
from asyncrl.loops.stopwatch import Stopwatch
from asyncrl.loops.vector_agent import TrainingVectorAgent, VectorAgent
from asyncrl.loops.vector_loop import VectorLoop
from asyncrl.loops.vector_stepper import VectorStepper
from asyncrl.loops.watchdog import Watchdog
from asyncrl.models.model import ModelSpec
from asyncrl.models.observations import has_images
from asyncrl.rpc.tasks import together
from asyncrl.rpc.tracebacks import describe
from asyncrl.runs.faults import count_faults
from asyncrl.settings import Target
from asyncrl.tally import Tally

_MOST_IDLE_EPISODES = 1000
"""More in a row than this, each with nothing to show, would be a hang."""

_KINDS: dict[type, Any] = {
    Loop: (Stepper, Agent, TrainingAgent),
    VectorLoop: (VectorStepper, VectorAgent, TrainingVectorAgent),
    MultiAgentLoop: (MultiStepper, MultiAgent, TrainingMultiAgent),
}


def loop_kind(source: EnvSource) -> type:
    return MultiAgentLoop if source.agents else VectorLoop if source.vector else Loop


@dataclass
class Scene:
    """What training and evaluation have in common."""

    source: EnvSource
    models: dict[str, ModelSpec]
    """By policy."""
    loop: Target
    services: dict[str, Any]
    timeout: float | None
    players: dict[str, list[Any]]
    """The agents that each policy can play, if the env has several."""
    frozen: set[str]

    @property
    def model(self) -> ModelSpec:
        return next(iter(self.models.values()))

    @property
    def trained(self) -> list[str]:
        return [policy for policy in self.models if policy not in self.frozen]

    @property
    def sees_images(self) -> bool:
        return any(has_images(spec.spaces.observation) for spec in self.models.values())

    def seats(self, policy: str) -> int:
        """The lanes that each env needs of a policy."""
        return len(self.players[policy]) or 1


class _Services(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"The run has no service {name!r}. Add services.{name}=my_module.MyRemote. "
            + (suggest(name, self) if self else "")
        )


class Crew:
    """`envs` has the number in the run of each Loop's first env, and its step is their width."""

    def __init__(self, scene: Scene, envs: range, training: bool, faults: Any = None) -> None:
        self._faults = faults
        self.loops: list[Any] = []
        self.steppers: list[Any] = []
        self.tally = Tally()
        self.stopwatch = Stopwatch(len(envs))
        self.lanes: list[Any] = list(range(0, len(envs) * envs.step, envs.step))
        """Where each Loop's envs are among those of this process: an int, or a slice of rows."""
        if scene.source.vector:
            self.lanes = [slice(lane, lane + envs.step) for lane in self.lanes]
        self._scene, self._envs, self._training = scene, envs, training
        self._watchdog: Watchdog | None = None

    def numbers(self, policy: str) -> range:
        """Of a policy's lanes in the run. With one agent, they are those of the envs."""
        seats, envs = self._scene.seats(policy), self._envs
        return range(envs.start * seats, (envs.start + len(envs) * envs.step) * seats)

    async def open(
        self, batchers: dict[str, Any], seed: int, feed: Any = None, render: bool = False
    ) -> None:
        """Make the envs and Loops, which store steps if there is a `feed`. The first can render."""
        scene, envs, self._seed = self._scene, self._envs, seed
        kind, *agent_kinds = _KINDS[loop_kind(scene.source)]
        shared = (scene, batchers) if scene.source.agents else batchers.values()
        make = agent_kinds[bool(feed)]
        agents = [make(*shared, lane, *[feed] * bool(feed)) for lane in self.lanes]
        self.steppers = [kind(scene, x, self._training, self.tally, self.stopwatch) for x in agents]
        if scene.source.vector:
            order = Order(envs.start, envs.step, seeds.derive(seed, "env", envs.start), render)
            with excused():
                pools = scene.source.make_pools(order, len(envs))
            for stepper, pool, index in zip(self.steppers, pools, envs, strict=True):
                stepper.open(pool, index)
        else:
            orders = [Order(index, render=render and index == envs.start) for index in envs]
            await together(*(x.open(order) for x, order in zip(self.steppers, orders, strict=True)))
        for stepper, agent, index in zip(self.steppers, agents, envs, strict=True):
            stepper.seed = seeds.derive(seed, "env", index)
            loop = scene.loop.cls.__new__(scene.loop.cls)
            loop.env, loop.agent, loop._stepper = stepper.env, agent, stepper
            loop.services = _Services(scene.services)
            loop.index, loop.training = index, self._training
            with excused():
                loop.__init__(**scene.loop.kwargs)
            self.loops.append(loop)
        if scene.timeout:
            self._watchdog = Watchdog(self.steppers, scene.timeout)

    def line_up(self) -> None:
        """From now on, the steps that Loops ask for in one pass are taken in a row."""
        lineup = Lineup(self.stopwatch)
        for stepper in self.steppers:
            stepper.lineup = lineup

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
        loop, before, idle = self.loops[number], progress(), 0
        while idle < _MOST_IDLE_EPISODES:
            try:
                await loop.run_episode()
            except (Exception, SystemExit) as error:
                await self._recover(number, error)
            self.steppers[number].end_episode()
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

    async def _recover(self, number: int, error: BaseException) -> None:
        """Drop a broken episode. Its steps are kept as truncated, and its score is not counted."""
        stepper, faults = self.steppers[number], self._faults
        own = stepper.owns(error)
        if not (faults and faults.budget and (own or isinstance(error, Unavailable))):
            raise error
        stepper.drop_episode()  # A service that died is its supervisor's fault to count.
        self.loops[number].agent.start_episode()
        limit, place = stepper.max_steps, f"env {stepper.order.number}"
        while own:
            try:
                faults.spend(place, describe(error), "The env is rebuilt.")
            except PartFailed as spent:
                raise spent from None
            await stepper.discard()
            try:
                await stepper.open(stepper.order)
            except Exception as again:
                error = again
                continue
            stepper.seed = seeds.derive(self._seed, place, count_faults(faults.run))
            self.loops[number].env, stepper.max_steps, own = stepper.env, limit, False

    async def run_vector(self, number: int) -> NoReturn:
        try:
            await self.loops[number].run()
        except Exception as error:
            # Its envs keep in step, so the whole process is replaced.
            broken = self.steppers[number].owns(error) or isinstance(error, Unavailable)
            if self._faults and self._faults.budget and broken and report_failure(error):
                await asyncio.Event().wait()
            raise
        raise RuntimeError(f"{type(self.loops[number]).__name__}.run returned. It must go on.")

"""The Loops of one process, with their envs."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from asyncrl.envs.source import EnvSource
from asyncrl.errors import suggest
from asyncrl.loops.agent import Agent
from asyncrl.loops.loop import Loop
from asyncrl.loops.stepper import Stepper
from asyncrl.loops.stopwatch import Stopwatch
from asyncrl.loops.watchdog import Watchdog
from asyncrl.models.model import ModelSpec
from asyncrl.rpc.tasks import together
from asyncrl.settings import Target
from asyncrl.tally import Tally

_MOST_IDLE_EPISODES = 1000
"""More in a row than this, each with nothing to show, would be a hang."""


@dataclass
class Scene:
    """What training and evaluation have in common."""

    source: EnvSource
    model: ModelSpec
    loop: Target
    services: dict[str, Any]
    timeout: float | None


class _Services(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"The run has no service {name!r}. Add +services.{name}._target_=my_module.MyRemote. "
            + (suggest(name, self) if self else "")
        )


class Crew:
    def __init__(self, scene: Scene, count: int) -> None:
        self.loops: list[Loop] = []
        self.steppers: list[Stepper] = []
        self.tally = Tally()
        self.stopwatch = Stopwatch(count)
        self._scene = scene
        self._watchdog: Watchdog | None = None

    async def open(self, agents: Mapping[int, Agent], training: bool) -> None:
        """Make an env and a Loop for each agent. The keys are the envs' numbers in the run."""
        scene = self._scene
        for agent in agents.values():
            spaces = scene.model.spaces
            self.steppers.append(Stepper(scene.source, spaces, agent, self.tally, self.stopwatch))
        await together(*(each.open(i) for each, i in zip(self.steppers, agents, strict=True)))
        for stepper, (index, agent) in zip(self.steppers, agents.items(), strict=True):
            loop = scene.loop.cls.__new__(scene.loop.cls)
            loop.env, loop.agent, loop._stepper = stepper.env, agent, stepper
            loop.services, loop.index, loop.training = _Services(scene.services), index, training
            loop.__init__(**scene.loop.kwargs)
            self.loops.append(loop)
        if scene.timeout:
            self._watchdog = Watchdog(self.steppers, scene.timeout)

    async def close(self) -> None:
        """Close every env, even if some raise."""
        if self._watchdog:
            self._watchdog.close()
        async with contextlib.AsyncExitStack() as stack:
            for stepper in self.steppers:
                stack.push_async_callback(stepper.close)

    async def play(self, lane: int, progress: Callable[[], int], lacking: str) -> None:
        """Run a Loop's episodes until `progress` changes. `lacking` is what it would then lack."""
        loop, before = self.loops[lane], progress()
        for _ in range(_MOST_IDLE_EPISODES):
            await loop.run_episode()
            self.steppers[lane].end_episode()
            loop.agent.start_episode()
            if progress() != before:
                return
            await asyncio.sleep(0)
        raise RuntimeError(
            f"{type(loop).__name__}.run_episode returned {_MOST_IDLE_EPISODES} times in a row "
            f"without a call to {lacking}."
        )

"""The part that collects experience."""

import asyncio
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from asyncrl import seeds
from asyncrl.loops.agent import TrainingAgent
from asyncrl.loops.batcher import Batcher, LocalBatcher, ServerBatcher
from asyncrl.loops.crew import Crew, Scene
from asyncrl.loops.feed import Feed
from asyncrl.loops.table import Table
from asyncrl.models.inference import Inference
from asyncrl.rpc import Remote, remote
from asyncrl.rpc.tasks import together


@dataclass
class Actor(Remote):
    name: str
    scene: Scene
    envs: range
    """The numbers in the run of this actor's envs."""
    rollout: int
    seed: int
    learner: Any
    server: Any
    """None for local inference."""
    groups: int
    states: dict[int, Any]
    """What the Loops saved, by env number."""

    def __post_init__(self) -> None:
        self._crew = Crew(self.scene, len(self.envs))
        self._ready = asyncio.Event()

    async def main(self) -> None:
        torch.set_num_threads(1)
        seeds.seed_globals(seeds.derive(self.seed, self.name))
        crew, spaces = self._crew, self.scene.model.spaces
        batcher: Batcher
        if self.server:
            size = -(-len(self.envs) // self.groups)
            batcher = ServerBatcher(self.server, size, spaces, len(self.envs), crew.stopwatch)
        else:
            inference = Inference(self.scene.model.build())
            batcher = LocalBatcher(inference, spaces, len(self.envs), crew.stopwatch)
        table = Table(spaces, self.rollout, self.envs)
        feed = Feed(self.name, self.learner, table, batcher, crew.tally, crew.stopwatch)
        agents = [TrainingAgent(batcher, lane, feed) for lane in range(len(self.envs))]
        try:
            await crew.open(dict(zip(self.envs, agents, strict=True)), training=True)
            for loop, stepper in zip(crew.loops, crew.steppers, strict=True):
                stepper.seed = seeds.derive(self.seed, "env", loop.index)
                if loop.index in self.states:
                    loop.load_state_dict(self.states[loop.index])  # type: ignore[attr-defined]
            self._ready.set()
            weights = [] if self.server else [inference.follow(self.learner)]
            await together(feed.run(), *weights, *map(self._play, range(len(agents)), agents))
        finally:
            await crew.close()

    @remote
    async def loop_states(self) -> dict[int, Any]:
        await self._ready.wait()
        return {loop.index: loop.state_dict() for loop in self._crew.loops}  # type: ignore[attr-defined]

    async def _play(self, lane: int, agent: TrainingAgent) -> NoReturn:
        while True:
            await self._crew.play(lane, lambda: agent.stored, "agent.observe")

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
from asyncrl.loops.vector_agent import TrainingVectorAgent
from asyncrl.models.inference import Inference
from asyncrl.rpc import Remote, remote
from asyncrl.rpc.tasks import together


@dataclass
class Actor(Remote):
    name: str
    scene: Scene
    envs: range
    """As a `Crew` takes it."""
    rollout: int
    seed: int
    off_policy: bool
    learner: Any
    intake: Any
    """Where fragments go: the learner, or a replay server."""
    server: Any
    """None for local inference."""
    groups: int
    states: dict[int, Any]
    """What the Loops saved, by env number."""

    def __post_init__(self) -> None:
        self._crew = Crew(self.scene, self.envs, training=True)
        self._ready = asyncio.Event()

    async def main(self) -> None:
        torch.set_num_threads(1)
        seeds.seed_globals(seeds.derive(self.seed, self.name))
        crew, scene, vector = self._crew, self.scene, self.scene.source.vector
        batcher: Batcher
        if self.server:
            batcher = ServerBatcher(self.server, -(-len(self.envs) // self.groups), scene, crew)
        else:
            inference = Inference(scene.model.build())
            batcher = LocalBatcher(inference, scene, crew)
        envs = range(self.envs.start, self.envs.stop)
        table = Table(scene.model.spaces, self.rollout, envs, vector, self.off_policy)
        feed = Feed(self.name, self.intake, table, batcher, crew.tally, crew.stopwatch)
        kind = TrainingVectorAgent if vector else TrainingAgent
        try:
            await crew.open([kind(batcher, lane, feed) for lane in crew.lanes], self.seed)
            for loop in crew.loops:
                if loop.index in self.states:
                    loop.load_state_dict(self.states[loop.index])
            self._ready.set()
            weights = [] if self.server else [inference.follow(self.learner)]
            play = crew.run_vector if vector else self._play
            await together(feed.run(), *weights, *map(play, range(len(crew.loops))))
        finally:
            await crew.close()

    @remote
    async def loop_states(self) -> dict[int, Any]:
        await self._ready.wait()
        return {loop.index: loop.state_dict() for loop in self._crew.loops}

    async def _play(self, number: int) -> NoReturn:
        agent = self._crew.loops[number].agent
        while True:
            await self._crew.play(number, lambda: agent.stored, "agent.observe")

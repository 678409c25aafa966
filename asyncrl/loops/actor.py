"""The part that collects experience."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.loops.batcher import Batcher, LocalBatcher, ServerBatcher
from asyncrl.loops.crew import Crew, Scene
from asyncrl.loops.feed import Feed
from asyncrl.loops.table import RaggedTable, Table
from asyncrl.models.inference import Inference
from asyncrl.rpc import Remote, remote
from asyncrl.rpc.tasks import together
from asyncrl.runs.faults import Faults

_SHORTEST_ROW = 8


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
    servers: dict[str, Any]
    """By policy. There are none for local inference."""
    groups: int
    states: dict[int, Any]
    """What the Loops saved, by env number."""
    faults: Faults
    afar: bool
    """Whether it is on another machine than the learner."""
    compile: bool

    def __post_init__(self) -> None:
        self._crew = Crew(self.scene, self.envs, training=True, faults=self.faults)
        self._ready = asyncio.Event()

    async def main(self) -> None:
        torch.set_num_threads(1)
        seeds.seed_globals(seeds.derive(self.seed, self.name))
        crew, scene, vector = self._crew, self.scene, self.scene.source.vector
        batchers: dict[str, Batcher] = {}
        followers = {}
        for policy, spec in scene.models.items():
            if self.servers:
                group = -(-len(self.envs) // self.groups) * scene.seats(policy)
                batchers[policy] = ServerBatcher(self.servers[policy], group, scene, crew, policy)
            else:
                followers[policy] = Inference(spec.build(), compile=self.compile)
                batchers[policy] = LocalBatcher(followers[policy], scene, crew, policy)
        table = RaggedTable if scene.source.agents else Table
        tables = {
            x: table(scene.models[x].spaces, self.rollout, crew.numbers(x), vector, self.off_policy)
            for x in scene.trained
        }
        feed = Feed(self.name, self.intake, tables, batchers, crew)
        try:
            await crew.open(batchers, self.seed, feed)
            if self._steps_in_a_row():
                crew.line_up()
            for loop in crew.loops:
                if loop.index in self.states:
                    loop.load_state_dict(self.states[loop.index])
            self._ready.set()
            weights = [each.follow(self.learner, policy) for policy, each in followers.items()]
            play = crew.run_vector if vector else self._play
            await together(
                feed.run(scene.timeout or 300 if self.afar else None),
                *weights,
                *map(play, range(len(crew.loops))),
            )
        finally:
            await crew.close()

    @remote
    async def loop_states(self) -> dict[int, Any]:
        await self._ready.wait()
        return {loop.index: loop.state_dict() for loop in self._crew.loops}

    def _steps_in_a_row(self) -> bool:
        source = self.scene.source
        if source.config.in_a_row is not None:
            return source.config.in_a_row
        # A row would merge the groups that take turns at a server.
        waits = self.servers or self.scene.services or source.config.threads or source.vector
        return source.backend.suits_a_row and not waits and len(self.envs) >= _SHORTEST_ROW

    def _play(self, number: int) -> Awaitable[None]:
        agent = self._crew.loops[number].agent
        return self._crew.play(number, lambda: agent.stored, "agent.observe", for_ever=True)

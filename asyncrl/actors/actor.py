"""The part that collects experience: it runs Loops, and follows what the learner publishes."""

import asyncio
from dataclasses import dataclass
from typing import NoReturn

import torch

from asyncrl import seeds
from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.actors.publication import Subscription
from asyncrl.actors.runner import LoopRunner, SavedStates
from asyncrl.actors.spec import ActorSpec
from asyncrl.compute.precision import cpu_has_bf16
from asyncrl.models.inference import Acting, Inference
from asyncrl.rpc import Handle, Remote, remote
from asyncrl.rpc.tasks import together
from asyncrl.runs.faults import Faults


@dataclass
class Actor(Remote):
    name: str
    spec: ActorSpec
    runner_class: type[LoopRunner]
    envs: range
    """The number in the run of each Loop's first env."""
    seed: int
    learner: Handle
    collector: Handle
    """The part that fragments go to: the learner, or a replay server."""
    servers: dict[str, Handle]
    """The model server of each policy. There are none with local inference."""
    acting: dict[str, Acting]
    """How each policy's model would run here."""
    groups: int
    saved: SavedStates
    faults: Faults
    on_lease: bool
    """Whether others may take its tickets if its machine goes silent."""

    def __post_init__(self) -> None:
        self._ready = asyncio.Event()
        self._version = -1

    async def main(self) -> None:
        torch.set_num_threads(1)
        seeds.seed_globals(seeds.derive(self.seed, self.name))
        models = {x: self.servers.get(x) or self._inference(x) for x in self.spec.models}
        runner = self.runner_class(self.spec, self.envs, models, True, self.faults, self.groups)
        buffers = {x: runner.make_buffer(x, self.name, self.seed) for x in self.spec.trained}
        sender = FragmentSender(
            self.name, self.collector, buffers, runner.clients, runner.tally, runner.stopwatch
        )
        self._runner, self._sender = runner, sender
        try:
            await runner.open(self.seed, sender)
            await self._receive()  # The envs need the changes so far before their wrappers' state.
            await runner.load(self.saved)
            self._ready.set()
            runner.stopwatch.show_to_watchers(self._figures)
            loops = map(runner.train, range(len(self.envs)))
            await together(sender.run(self.on_lease), self._follow(), *loops)
        finally:
            await runner.close()

    @remote
    async def saved_states(self) -> SavedStates:
        await self._ready.wait()
        return self._runner.saved_states()

    def _figures(self) -> dict[str, float]:
        steps = sum(stepper.steps for stepper in self._runner.steppers) * self.envs.step
        return {"steps": steps, "version": self._version}

    def _inference(self, policy: str) -> Inference:
        acting = self.acting[policy]
        if not cpu_has_bf16():  # This may be another machine than the learner's.
            acting = acting._replace(precision="float32")
        return Inference(self.spec.models[policy].build(), acting)

    async def _follow(self) -> NoReturn:
        while True:
            await self._receive()

    async def _receive(self) -> None:
        """Take in the next version. Loops whose tickets name it can then start."""
        runner, policies = self._runner, [] if self.servers else list(self.spec.models)
        opponents = runner.opponents.held()  # Or one might go while the learner leaves it out.
        wanted = Subscription(self._version, policies, list(opponents), len(runner.changes))
        news = await self.learner.publication(wanted)
        for client in runner.clients.values():
            await client.receive(news)
        runner.opponents.receive(news, self.acting)
        runner.changes += news.changes
        self._version = news.version
        self._sender.reach(news.version)

"""The part that collects experience: it runs Loops, and follows what the learner publishes."""

import asyncio
from dataclasses import dataclass
from typing import NoReturn

import torch

from asyncrl import seeds
from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.actors.inference_client import ServerInference
from asyncrl.actors.publication import Follower, Subscription
from asyncrl.actors.runner import LoopRunner, SavedStates
from asyncrl.actors.spec import ActorSpec
from asyncrl.compute.precision import cpu_has_bf16
from asyncrl.models.inference import Acting, Inference
from asyncrl.models.shared_weights import free_weights
from asyncrl.replay.schedule import Schedule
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
    outlet: Handle
    """The part on this machine that has the publications: the learner, or a relay."""
    collector: Handle
    """The part that issues tickets: the learner, or a replay server."""
    depots: dict[int, Handle]
    """By a ticket's `taker`, the parts that take fragments. Any other goes to the collector."""
    schedule: Schedule | None
    """Only a repeatable run has one."""
    is_paced: bool
    """Whether a Loop waits for the version on its ticket."""
    servers: dict[str, Handle]
    """The model server of each policy. There are none with local inference."""
    near: set[str]
    """The policies whose servers are on this machine."""
    acting: dict[str, Acting]
    """How each policy's model would run here."""
    groups: int
    saved: SavedStates
    faults: Faults
    on_lease: bool
    """Whether others may take its tickets if its machine goes silent."""

    def __post_init__(self) -> None:
        self._ready = asyncio.Event()
        self._follower, self._version = Follower(self.outlet), -1

    async def main(self) -> None:
        torch.set_num_threads(1)
        seeds.seed_globals(seeds.derive(self.seed, self.name))
        models = {x: self.servers.get(x) or self._inference(x) for x in self.spec.models}
        runner = self.runner_class(self.spec, self.envs, models, True, self.faults, self.groups)
        buffers = {x: runner.make_buffer(x, self.name, self.seed) for x in self.spec.trained}
        sender = FragmentSender(
            self.name, self.collector, buffers, runner.clients, runner.tally, runner.stopwatch
        )
        sender.depots, sender.is_paced = self.depots, self.is_paced
        self._runner, self._sender = runner, sender
        try:
            await runner.open(self.seed, sender)
            for policy in self.near:
                if isinstance(client := runner.clients[policy], ServerInference):
                    await client.share_observations()
            await self._receive(0)  # The envs need the changes before their wrappers' state.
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
        free_weights(
            model := self.spec.models[policy].build()
        )  # The learner may be long in coming.
        return Inference(model, acting)

    async def _follow(self) -> NoReturn:
        """Fetch only the versions that this actor's Loops will use."""
        first = self.envs.start // self.envs.step
        loops = range(first, first + len(self.envs))
        while True:
            if self.schedule:
                await self._receive(self.schedule.next_version(self._version + 1, loops))
            else:
                await self._receive(await self._sender.lacking_version())

    async def _receive(self, least: int) -> None:
        """Take in that version, or a newer one. Loops whose tickets name it can then start."""
        runner, policies = self._runner, [] if self.servers else list(self.spec.models)
        opponents = runner.opponents.held()  # Or one might go while the learner leaves it out.
        wanted = Subscription(least, policies, list(opponents), len(runner.changes))
        news = await self._follower.next(wanted)
        for client in runner.clients.values():
            await client.receive(news)
        runner.opponents.receive(news, self.acting)
        runner.changes += news.changes
        self._version = news.version
        self._sender.reach(news.version)

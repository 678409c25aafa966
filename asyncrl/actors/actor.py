"""The part that collects experience."""

import asyncio
from dataclasses import dataclass
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.actors.change_follower import ChangeFollower
from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.actors.groups import Groups
from asyncrl.actors.rollout_buffer import RaggedRolloutBuffer, RolloutBuffer
from asyncrl.actors.runner import LoopRunner
from asyncrl.actors.scheduled_sender import ScheduledSender
from asyncrl.actors.spec import ActorSpec
from asyncrl.compute.precision import cpu_has_bf16
from asyncrl.models.repeatable import Blocks, make_inference
from asyncrl.replay.schedule import Schedule
from asyncrl.rpc import Handle, Remote, remote
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.tasks import together
from asyncrl.runs.faults import Faults


@dataclass
class Actor(Remote):
    name: str
    spec: ActorSpec
    envs: range
    """As a `LoopRunner` takes it."""
    rollout: int
    seed: int
    off_policy: bool
    learner: Handle
    source: Handle
    """Where fragments go: the learner, or a replay server."""
    servers: dict[str, Handle]
    """By policy. There are none for local inference."""
    groups: int
    states: dict[str, dict[int, Any]]
    """What the `loops` and the `wrappers` saved, by env number."""
    faults: Faults
    on_another_machine: bool
    compile: bool
    precision: str
    schedule: Schedule | None
    """Of a repeatable run, like the `blocks` of each policy."""
    blocks: dict[str, Blocks]
    has_callbacks: bool

    def __post_init__(self) -> None:
        self._ready = asyncio.Event()

    async def main(self) -> None:
        torch.set_num_threads(1)
        seeds.seed_globals(seeds.derive(self.seed, self.name))
        spec = self.spec
        own = {} if self.servers else spec.models
        # An on-policy ratio starts at 1 only if the actor rounds as the learner does.
        as_learner = self.precision == "bf16" and not self.off_policy and cpu_has_bf16()
        options = {"compile": self.compile, "precision": "bf16" if as_learner else "float32"}
        local = {
            policy: make_inference(x.build(), self.blocks.get(policy), **options)
            for policy, x in own.items()
        }
        runner = LoopRunner(spec, self.envs, self.servers or local, True, self.faults, self.groups)
        self._runner = runner
        buffers = {policy: self._make_buffer(policy) for policy in spec.trained}
        shared = self.name, self.source, buffers, runner.clients, runner.tally, runner.stopwatch
        sender = (
            ScheduledSender(self.schedule, self.envs, *shared)
            if self.schedule
            else FragmentSender(*shared)
        )
        try:
            await runner.open(self.seed, sender)
            for loop in runner.loops:
                if loop.index in self.states["loops"]:
                    loop.load_state_dict(self.states["loops"][loop.index])
            changes = ChangeFollower(self.learner)
            if self.has_callbacks:
                await changes.fetch()
                runner.follow(changes.log)
            await runner.load_wrappers(self.states["wrappers"])
            self._ready.set()
            weights = [each.follow(self.learner, policy) for policy, each in local.items()]
            if spec.source.agents:
                sender.followers.append(runner.opponents)
                weights.append(runner.opponents.follow(self.learner, self.blocks))
            if self.has_callbacks:
                sender.followers.append(changes)
                weights.append(changes.follow())
            await together(
                sender.run(self.on_another_machine),
                *weights,
                *map(self._play, range(len(runner.loops))),
            )
        finally:
            await runner.close()

    @remote
    async def saved_states(self) -> dict[str, dict[int, Any]]:
        await self._ready.wait()
        pairs = list(zip(self._runner.loops, self._runner.steppers, strict=True))
        return {
            "loops": {x.index: x.state_dict() for x, _ in pairs if has_state(type(x))},
            "wrappers": {loop.index: x.wrappers.state_dict() for loop, x in pairs if x.wrappers},
        }

    def _make_buffer(self, policy: str) -> Any:
        spec = self.spec
        if spec.source.text:
            return Groups(self.rollout, seeds.derive(self.seed, self.name))
        buffer = RaggedRolloutBuffer if spec.source.agents else RolloutBuffer
        spaces, lanes = spec.models[policy].spaces, self._runner.numbers(spec.seats(policy))
        return buffer(spaces, self.rollout, lanes, spec.source.vector, self.off_policy)

    async def _play(self, number: int) -> None:
        agent = self._runner.loops[number].agent
        await agent.prepare()
        if self.spec.source.vector:
            await self._runner.run_vector(number)
        await self._runner.play(number, lambda: agent.stored, "agent.observe", for_ever=True)

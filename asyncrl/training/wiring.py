"""A training run as a `Program`: which parts each machine has, and how a dead one is replaced.

The plan's `Layout` says where each part goes, and the algorithm's `Family` supplies the classes.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch

from asyncrl import seeds
from asyncrl.actors.actor import Actor
from asyncrl.actors.evaluator import Evaluator
from asyncrl.actors.publication import Relay
from asyncrl.actors.runner import SavedStates
from asyncrl.compute import devices
from asyncrl.config.layout import (
    EVALUATOR,
    LEARNER,
    MODEL_SERVER,
    REPLAY,
    actor_name,
    numbered,
    service_name,
)
from asyncrl.families import family_of
from asyncrl.families.collector import LeaseKeeper
from asyncrl.families.depot import Depot
from asyncrl.families.shards import ReplayShard
from asyncrl.internals import COMPILER_MODULES
from asyncrl.launch.launcher import STOP_GRACE, Job
from asyncrl.launch.part import Part
from asyncrl.launch.program import Program
from asyncrl.policy.evaluation import evaluator_part, service_part
from asyncrl.rpc import Handle
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.worker import Worker, WorkerInTurns
from asyncrl.runs import checkpoints
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints
from asyncrl.runs.faults import count_faults
from asyncrl.runs.folder import WATCH
from asyncrl.training.attempt import Attempt, Restart
from asyncrl.training.checkpointer import Peers
from asyncrl.training.rank import Rank
from asyncrl.training.trainer import Trainer


def job_of_node(attempt: Attempt, node: int, saved: Checkpoint | None = None) -> Job:
    """All the parts of one of the run's nodes. `saved` spares reading the last checkpoint."""
    return _job(attempt, lambda wiring: wiring.add_node(node), saved)


def job_of_actors(attempt: Attempt, numbers: Sequence[int]) -> Job:
    """A job with only these actors, for a machine that joins the run."""
    return _job(attempt, lambda wiring: wiring.add_guests(numbers), None)


def _job(attempt: Attempt, add: Callable[["_Wiring"], None], saved: Checkpoint | None) -> Job:
    plan = attempt.plan

    def program(saved: Checkpoint | None, seed: int) -> Program:
        add(wiring := _Wiring(attempt, saved or _last_saved(attempt), seed))
        return wiring.program

    def recover(name: str, message: str) -> Part:
        """The replacement has the state of the last checkpoint, and a new seed."""
        if name.startswith((LEARNER, REPLAY)):
            attempt.faults.spend(name, message, "The run restarts from its last checkpoint.")
            raise Restart(message)
        part = program(None, seeds.derive(attempt.seed, count_faults(attempt.run) + 1)).parts[name]
        remedy = "It is replaced."
        if name.startswith(service_name("")):
            remedy = "It comes back with its saved state."
            if part.state is None:
                remedy = "Warning: it comes back empty, because it has no saved state_dict."
        attempt.faults.spend(name, message, remedy)
        return part

    job = program(saved, attempt.seed).job(plan.config.transport)
    job.logs, job.recover, job.orphan_seconds = attempt.run / "logs", recover, STOP_GRACE
    job.timeout, job.network = plan.spec.timeout, attempt.network
    job.watch = attempt.folder / WATCH
    job.spins = plan.spins and plan.nodes == 1 and LEARNER in job.leads
    # Beside a GPU, importing the compiler might start CUDA, which does not survive a fork.
    if plan.compiling.acting and not devices.count_of("cuda"):
        job.preload = COMPILER_MODULES
    return job


def _last_saved(attempt: Attempt) -> Checkpoint:
    if paths := list(Checkpoints(attempt.run).by_step().values()):
        return checkpoints.read(paths[-1])
    return {"wrappers": attempt.first_wrappers()}


class _Wiring:
    """Adds parts to its `program`. A handle is only a name, so it may be of another node's part."""

    def __init__(self, attempt: Attempt, saved: Checkpoint, seed: int) -> None:
        self.program = Program()
        self._attempt, self._plan, self._saved, self._seed = attempt, attempt.plan, saved, seed
        plan = attempt.plan
        self._family, self._layout = family_of(plan.algorithm), plan.layout()
        self._format = self._family.runner(plan.spec.source).format
        self._learner = self._outlet = Handle(LEARNER, Trainer)
        """The outlet is where this machine's parts get their publications."""
        has_server = self._layout.shards == 1
        self._replay = Handle(REPLAY, self._family.Collector) if has_server else None
        """A replay server that is not sharded also has the collector."""

    def add_node(self, node: int) -> None:
        plan, config, layout = self._plan, self._plan.config, self._layout
        here = set(layout.parts_on(node))
        actors = [x for x in range(layout.actors) if actor_name(x) in here]
        servers = [x for x in range(len(layout.servers)) if numbered(MODEL_SERVER, x) in here]
        if relay := layout.relay_on(node):
            self._outlet = self.program.serve(relay, Relay, self._learner)
        for key in config.services:
            if service_name(key) in here:
                self.program.add(service_part(plan, key, self._saved))
        ranks = [x for x in range(config.learners.count) if numbered(LEARNER, x) in here]
        for number in servers:
            device = devices.deal(plan.device, layout.turn_of(numbered(MODEL_SERVER, number)))
            self._add_model_server(number, device, len(servers))
        for shard in range(layout.shards):
            if numbered(REPLAY, shard) in here:
                self._add_shard(shard)
        self._add_actors(actors, on_another_machine=bool(node))
        if EVALUATOR in here:
            self.program.add(evaluator_part(plan, self._attempt.faults))
        for rank in filter(None, ranks):
            arguments = self._attempt.setup(), self._format, self._learner
            folder = self._attempt.folder / "ranks"
            self.program.serve(numbered(LEARNER, rank), Rank, *arguments, folder, rank)
        if not node:
            self._add_learner()

    def add_guests(self, numbers: Sequence[int]) -> None:
        self._outlet = self.program.serve(f"relay-guest-{min(numbers)}", Relay, self._learner)
        self._add_actors(numbers, on_another_machine=True)

    def _add_actors(self, numbers: Sequence[int], on_another_machine: bool) -> None:
        plan, collector, server = self._plan, self._replay or self._learner, self._family.Server
        takers = range(plan.takers.parts)
        kind, takers = (REPLAY, takers) if plan.takers.by_loop else (LEARNER, takers[1:])
        depots = {x: Handle(numbered(kind, x), Depot) for x in takers}
        for number in numbers:
            first = number * plan.envs_per_actor
            envs = range(first, first + plan.envs_per_actor, plan.width)
            servers, node_of = self._layout.servers_of(number), self._layout.node_of
            node = node_of.get(actor_name(number))
            self.program.serve(
                actor_name(number),
                Actor,
                name=actor_name(number),
                spec=plan.spec,
                runner_class=self._family.runner(plan.spec.source),
                envs=envs,
                seed=self._seed,
                outlet=self._outlet,
                collector=collector,
                depots=depots,
                schedule=plan.schedule(self._attempt.progress.version),
                is_paced=plan.is_paced,
                servers={k: Handle(x, server) for k, x in servers.items()},
                near={policy for policy, x in servers.items() if node_of[x] == node},
                acting={x: plan.acting(x, self._attempt.seed) for x in plan.spec.models},
                groups=plan.groups,
                saved=self._states_of(envs),
                faults=self._attempt.faults,
                # In a repeatable run, no other actor could fill its fragments.
                on_lease=on_another_machine and bool(plan.unrepeatable),
            )
        if on_another_machine and numbers:
            names = list(map(actor_name, numbers))
            self.program.serve(f"lease-{min(numbers)}", LeaseKeeper, collector, names)

    def _add_shard(self, shard: int) -> None:
        arguments = self._attempt.setup(), self._format
        if self._replay:
            self.program.serve(REPLAY, self._family.Collector, *arguments)
        else:
            self.program.serve(
                numbered(REPLAY, shard), ReplayShard, *arguments, self._learner, shard
            )

    def _add_learner(self) -> None:
        plan, config = self._plan, self._plan.config
        saving = has_state(plan.spec.loop.cls) or plan.spec.source.stateful
        peers = Peers(
            {k: plan.spec.services[k] for k, x in config.services.items() if has_state(x.cls)},
            [Handle(actor_name(x), Actor) for x in range(self._layout.actors) if saving],
            Handle(EVALUATOR, Evaluator) if config.eval.every else None,
            self._replay,
        )
        self.program.serve(LEARNER, Trainer, self._attempt, peers)
        self.program.leads.add(LEARNER)
        if config.services:
            # Inline, the Learner needs a thread from which it can wait for a service. The other
            # parts then draw from torch's generator, and its other ranks may be waiting too.
            in_turns = functools.partial(WorkerInTurns, _keeping_torch_generator)
            self.program.parts[LEARNER].inline_worker = (
                Worker if config.learners.count > 1 else in_turns
            )

    def _add_model_server(self, number: int, device: str, on_this_node: int) -> None:
        plan, policy, name = (
            self._plan,
            self._layout.servers[number],
            numbered(MODEL_SERVER, number),
        )
        sharing = -(-on_this_node // len(plan.spec.models))
        threads = max(plan.threads // sharing, 1) if plan.device == "cpu" else 1
        acting = plan.acting(policy, self._attempt.seed, device)
        arguments = plan.spec.models[policy], self._outlet, acting, threads, self._seed + number
        self.program.serve(name, self._family.Server, *arguments)
        self.program.parts[name].timeout = plan.spec.timeout

    def _states_of(self, envs: range) -> SavedStates:
        """New envs have no state of their own, so their wrappers get that of any other env."""
        learned = self._saved.get("wrappers", {})
        loops, wrappers = (
            {i: x[i] for i in envs if i in x} for x in (self._saved.get("loops", {}), learned)
        )
        return SavedStates(loops, wrappers or dict(list(learned.items())[:1]))


def _keeping_torch_generator() -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng(devices=[])

"""A training run as a `Program`: which parts each machine has, and how a dead one is replaced.

Node 0 has the learner, the evaluator and every server. The learner's other ranks fill the nodes in
order, and the actors are dealt out round them. The algorithm's `Family` supplies the classes.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from asyncrl import seeds
from asyncrl.actors.actor import Actor
from asyncrl.actors.evaluator import Evaluator
from asyncrl.actors.runner import SavedStates
from asyncrl.compute import devices
from asyncrl.config.schema import NetworkConfig
from asyncrl.families import family_of
from asyncrl.families.collector import LeaseKeeper
from asyncrl.internals import COMPILER_MODULES
from asyncrl.launch.launcher import STOP_GRACE, Job
from asyncrl.launch.part import Part
from asyncrl.launch.program import Program
from asyncrl.learners import LearnerGroup
from asyncrl.planning.planner import service_name
from asyncrl.policy.evaluation import EVALUATOR, evaluator_part, service_part
from asyncrl.rpc import Handle, Remote
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.worker import Worker, WorkerInTurns
from asyncrl.runs import checkpoints
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints
from asyncrl.runs.faults import count_faults
from asyncrl.training.attempt import Attempt, Restart
from asyncrl.training.checkpointer import Peers
from asyncrl.training.trainer import Trainer

LEARNER, REPLAY = "learner", "replay"


def job_of_node(attempt: Attempt, node: int, saved: Checkpoint | None = None) -> Job:
    """All the parts of one of the run's nodes. `saved` spares reading the last checkpoint."""
    return _job(attempt, lambda wiring: wiring.add_node(node), saved)


def job_of_actors(attempt: Attempt, numbers: Sequence[int]) -> Job:
    """A job with only these actors, for a machine that joins the run."""
    return _job(attempt, lambda wiring: wiring.add_actors(numbers, on_another_machine=True), None)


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
        plan, config, self._family = (
            attempt.plan,
            attempt.plan.config,
            family_of(attempt.plan.algorithm),
        )
        self._learner = Handle(LEARNER, Trainer)
        self._replay = Handle(REPLAY, self._family.Collector) if config.replay.server else None
        served = plan.inference == "server" and plan.has_actors
        self._servers = list(plan.spec.models) * config.model_servers if served else []
        """The policy of each model server."""
        self._actors = range(config.actors.processes if plan.has_actors else 0)

    def add_node(self, node: int) -> None:
        plan, config, program = self._plan, self._plan.config, self.program
        if not node:
            for key in config.services:
                program.add(service_part(plan, key, self._saved))
            for number in range(len(self._servers)):
                self._add_model_server(number)
            if self._replay:
                fragments = self._family.runner(plan.spec.source).format
                program.serve(REPLAY, self._family.Collector, self._attempt.setup(), fragments)
        if not plan.actors_apart:
            self.add_actors(self._actors[(node - 1) % plan.nodes :: plan.nodes], bool(node))
        if config.eval.every and not node:
            program.add(evaluator_part(plan, self._attempt.faults))
        for rank in range(1, config.learners.count):
            if rank // plan.learners_per_node == node:
                folder = self._attempt.folder / "ranks"
                program.serve(
                    f"{LEARNER}-{rank}", _Rank, folder, rank, plan.threads, config.network
                )
        if not node:
            self._add_learner()

    def add_actors(self, numbers: Sequence[int], on_another_machine: bool) -> None:
        plan, collector = self._plan, self._replay or self._learner
        for number in numbers:
            first = number * plan.envs_per_actor
            envs = range(first, first + plan.envs_per_actor, plan.width)
            self.program.serve(
                f"actor-{number}",
                Actor,
                name=f"actor-{number}",
                spec=plan.spec,
                runner_class=self._family.runner(plan.spec.source),
                envs=envs,
                seed=self._seed,
                learner=self._learner,
                collector=collector,
                servers=self._servers_of(number),
                acting={x: plan.acting(x, self._attempt.seed) for x in plan.spec.models},
                groups=plan.groups,
                saved=self._states_of(envs),
                faults=self._attempt.faults,
                # In a repeatable run, no other actor could fill its fragments.
                on_lease=on_another_machine and bool(plan.unrepeatable),
            )
        if on_another_machine and numbers:
            names = [f"actor-{number}" for number in numbers]
            self.program.serve(f"lease-{min(numbers)}", LeaseKeeper, collector, names)

    def _add_learner(self) -> None:
        plan, config = self._plan, self._plan.config
        saving = has_state(plan.spec.loop.cls) or plan.spec.source.stateful
        peers = Peers(
            {k: plan.spec.services[k] for k, x in config.services.items() if has_state(x.cls)},
            [Handle(f"actor-{number}", Actor) for number in self._actors if saving],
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

    def _add_model_server(self, number: int) -> None:
        plan, policy = self._plan, self._servers[number]
        threads = max(plan.threads // plan.config.model_servers, 1) if plan.device == "cpu" else 1
        device = devices.deal(plan.device, plan.learners_per_node + number)
        acting, name = plan.acting(policy, self._attempt.seed, device), _server_name(number)
        arguments = plan.spec.models[policy], self._learner, acting, threads, self._seed + number
        self.program.serve(name, self._family.Server, *arguments)
        self.program.parts[name].timeout = plan.spec.timeout

    def _servers_of(self, actor: int) -> dict[str, Handle]:
        """An actor always has the same servers, because they keep its envs' exploration noise."""
        policies = len(self._plan.spec.models)
        first = actor % self._plan.config.model_servers * policies
        own = enumerate(self._servers[first : first + policies], first)
        return {policy: Handle(_server_name(number), self._family.Server) for number, policy in own}

    def _states_of(self, envs: range) -> SavedStates:
        """New envs have no state of their own, so their wrappers get that of any other env."""
        learned = self._saved.get("wrappers", {})
        loops, wrappers = (
            {i: x[i] for i in envs if i in x} for x in (self._saved.get("loops", {}), learned)
        )
        return SavedStates(loops, wrappers or dict(list(learned.items())[:1]))


@dataclass
class _Rank(Remote):
    """A rank of the learner other than the first."""

    folder: Path
    rank: int
    threads: int
    network: NetworkConfig

    async def main(self) -> None:
        torch.set_num_threads(self.threads)
        os.environ.update(self.network.environment())
        # It has a thread of its own even inline, because it blocks until rank 0 calls.
        with contextlib.closing(Worker()) as worker:
            await worker.run(LearnerGroup.follow, self.folder, self.rank)


def _server_name(number: int) -> str:
    return f"model-server-{number}" if number else "model-server"


def _keeping_torch_generator() -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng(devices=[])

"""The parts of a training run and of an evaluation: their handles, places and replacements."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.actors.actor import Actor
from asyncrl.actors.evaluator import Evaluator
from asyncrl.compute import devices
from asyncrl.config.schema import NetworkConfig
from asyncrl.launch.launcher import STOP_GRACE, Job
from asyncrl.launch.part import Part
from asyncrl.learners import LearnerGroup
from asyncrl.models import ModelServer
from asyncrl.models.language_server import LanguageServer
from asyncrl.planning.planner import service_name
from asyncrl.policy.evaluation import evaluator_part, service_part
from asyncrl.rpc import Handle
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.worker import Worker
from asyncrl.runs import checkpoints
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints
from asyncrl.runs.faults import count_faults
from asyncrl.training.attempt import Attempt, Restart
from asyncrl.training.batch_source import keep_leases
from asyncrl.training.checkpointer import Peers
from asyncrl.training.replay_source import ReplaySource
from asyncrl.training.trainer import Trainer

LEARNER = "learner"

Maker = Callable[[Checkpoint, int], Part]
"""Makes a part from the state that was saved last, and a seed."""


class Wiring:
    """Node 0 has the learner and every server. Ranks fill the nodes in order; actors go round."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._plan = attempt, attempt.plan
        plan, config = attempt.plan, attempt.plan.config
        self._learner = Handle(LEARNER, Trainer)
        self._replay = Handle("replay", ReplaySource) if config.replay.server else None
        served = plan.inference == "server" and plan.has_actors
        self._servers = list(plan.spec.models) * config.model_servers * served
        """The policy of each model server."""
        self._server = LanguageServer if plan.spec.source.text else ModelServer
        self._actors = range(config.actors.processes * plan.has_actors)

    def on_node(self, node: int) -> dict[str, Maker]:
        plan, config, makers = self._plan, self._plan.config, dict[str, Maker]()
        if not node:
            for key in config.services:
                makers[service_name(key)] = functools.partial(service_part, plan, key)
            for number in range(len(self._servers)):
                makers[_server_part(number)] = functools.partial(self._model_server, number)
            if self._replay:
                makers["replay"] = lambda *_: _served("replay", ReplaySource, self._attempt)
        if not plan.actors_apart:
            makers |= self.actors(self._actors[(node - 1) % plan.nodes :: plan.nodes], bool(node))
        if config.eval.every and not node:
            makers["evaluator"] = lambda *_: evaluator_part(plan, self._attempt.faults)
        for rank in range(1, config.learners.count):
            if rank // plan.learners_per_node == node:
                makers[f"{LEARNER}-{rank}"] = functools.partial(self._rank, rank)
        return makers if node else makers | {LEARNER: self._trainer}

    def actors(self, numbers: Sequence[int], on_another_machine: bool) -> dict[str, Maker]:
        makers: dict[str, Maker] = {
            f"actor-{i}": functools.partial(self._actor, i, on_another_machine) for i in numbers
        }
        if on_another_machine and makers:
            name, arguments = f"lease-{min(numbers)}", (self._replay or self._learner, list(makers))
            makers[name] = lambda *_: Part(name, keep_leases, arguments, {}, served=False)
        return makers

    def job(self, makers: dict[str, Maker], saved: Checkpoint | None = None) -> Job:
        attempt = self._attempt
        saved = saved or self._last_saved()

        def recover(name: str, message: str) -> Part:
            if name.startswith((LEARNER, "replay")):
                attempt.faults.spend(name, message, "The run restarts from its last checkpoint.")
                raise Restart(message)
            part = makers[name](self._last_saved(), self._seed(count_faults(attempt.run) + 1))
            remedy = "It is replaced."
            if name.startswith(service_name("")):
                remedy = "It comes back with its saved state."
                if part.state is None:
                    remedy = "Warning: it comes back empty, because it has no saved state_dict."
            attempt.faults.spend(name, message, remedy)
            return part

        parts = [make(saved, self._seed(0)) for make in makers.values()]
        job = Job(parts, {LEARNER} & makers.keys(), attempt.run / "logs", recover=recover)
        job.timeout, job.network = self._plan.spec.timeout, attempt.network
        job.transport, job.orphan_seconds = self._plan.config.transport, STOP_GRACE
        job.spins = self._plan.spins and self._plan.nodes == 1 and LEARNER in makers
        return job

    def _seed(self, faults: int) -> int:
        return seeds.derive(self._attempt.seed, faults) if faults else self._attempt.seed

    def _last_saved(self) -> Checkpoint:
        paths = list(Checkpoints(self._attempt.run).by_step().values())
        if paths:
            return checkpoints.read(paths[-1])
        return {"wrappers": wrappers} if (wrappers := self._attempt.first_wrappers()) else {}

    def _model_server(self, number: int, _: Checkpoint, seed: int) -> Part:
        plan, model = self._plan, self._plan.spec.models[self._servers[number]]
        threads = max(plan.threads // plan.config.model_servers, 1) if plan.device == "cpu" else 1
        device = devices.deal(plan.device, plan.learners_per_node + number)
        blocks = plan.blocks(self._attempt.seed).get(model.policy)
        options = {"blocks": blocks, "compile": plan.compiling.acting, "precision": plan.precision}
        return Part(
            _server_part(number),
            self._server,
            (model, self._learner, device, threads, seed + number),
            {} if plan.spec.source.text else options,
            served=True,
            timeout=plan.spec.timeout,
        )

    def _servers_of(self, actor: int) -> dict[str, Handle]:
        """Always the same ones, because they keep the exploration noise of its envs."""
        policies = len(self._plan.spec.models)
        first = actor % self._plan.config.model_servers * policies
        own = enumerate(self._servers[first : first + policies], first)
        return {policy: Handle(_server_part(number), self._server) for number, policy in own}

    def _actor(self, number: int, on_another_machine: bool, saved: Checkpoint, seed: int) -> Part:
        plan, name = self._plan, f"actor-{number}"
        envs = range(number * plan.envs_per_actor, (number + 1) * plan.envs_per_actor, plan.width)
        learned = saved.get("wrappers", {})
        loops, wrappers = (
            {i: x[i] for i in envs if i in x} for x in (saved.get("loops", {}), learned)
        )
        actor = functools.partial(
            Actor,
            name=name,
            spec=plan.spec,
            envs=envs,
            rollout=plan.rollout,
            seed=seed,
            off_policy=plan.off_policy,
            learner=self._learner,
            source=self._replay or self._learner,
            servers=self._servers_of(number),
            groups=plan.groups,
            states={"loops": loops, "wrappers": wrappers or dict(list(learned.items())[:1])},
            faults=self._attempt.faults,
            on_another_machine=on_another_machine,
            compile=plan.compiling.acting,
            precision=plan.precision,
            schedule=self._attempt.schedule,
            blocks=plan.blocks(self._attempt.seed),
            has_callbacks=bool(plan.config.callbacks),
        )
        return _served(name, actor)

    def _rank(self, rank: int, *_: object) -> Part:
        arguments = (
            self._attempt.folder / "ranks",
            rank,
            self._plan.threads,
            self._plan.config.network,
        )
        return Part(f"{LEARNER}-{rank}", _follow, arguments, {}, served=False)

    def _trainer(self, *_: object) -> Part:
        plan, config = self._plan, self._plan.config
        saving = has_state(plan.spec.loop.cls) or plan.spec.source.stateful
        peers = Peers(
            {k: plan.spec.services[k] for k, x in config.services.items() if has_state(x.cls)},
            [Handle(f"actor-{number}", Actor) for number in self._actors if saving],
            Handle("evaluator", Evaluator) if config.eval.every else None,
            self._replay,
        )
        return _served(LEARNER, Trainer, self._attempt, peers)


async def _follow(folder: Path, rank: int, threads: int, network: NetworkConfig) -> None:
    """On a thread of its own, even inline, because it blocks until rank 0 calls."""
    torch.set_num_threads(threads)
    os.environ.update(network.environment())
    with contextlib.closing(Worker()) as worker:
        await worker.run(LearnerGroup.follow, folder, rank)


def _server_part(number: int) -> str:
    return f"model-server-{number}" if number else "model-server"


def _served(name: str, cls: Any, *args: Any) -> Part:
    return Part(name, cls, args, {}, served=True)

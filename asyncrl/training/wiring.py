"""The parts of a training run and of an evaluation, and the handles between them."""

import contextlib
from pathlib import Path
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.launch.part import Part
from asyncrl.learners import LearnerGroup
from asyncrl.loops.actor import Actor
from asyncrl.loops.evaluator import Evaluator
from asyncrl.models import ModelServer
from asyncrl.rpc import Handle, Remote
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.worker import Worker
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.training.intake import ReplayIntake
from asyncrl.training.keeper import Peers
from asyncrl.training.plan import Plan, service_part
from asyncrl.training.progress import Progress
from asyncrl.training.trainer import RANKS, Start, Trainer
from asyncrl.training.weights import weights_of

LEARNER = "learner"
EVALUATION = "evaluation"


def training_parts(
    plan: Plan, folder: Path, progress: Progress, start: Start, saved: Checkpoint
) -> list[Part]:
    """`saved` is what a resumed run's services and Loops start from."""
    config, parts = plan.config, _services(plan, saved)

    def serve(name: str, cls: type[Remote], *args: Any) -> Handle:
        parts.append(Part(name, cls, args, {}, served=True))
        return Handle(name, cls)

    # Another seed after a resume, or the envs would replay the run's first episodes.
    seed = seeds.derive(config.seed, progress.env_steps)
    learner, servers = Handle(LEARNER, Trainer), {}
    if plan.inference == "server" and not plan.offline:
        for i, (policy, spec) in enumerate(plan.scene.models.items()):
            name = f"model-server-{i}" if i else "model-server"
            placing = plan.device, plan.threads, seed + i
            servers[policy] = serve(name, ModelServer, spec, learner, *placing)
    replay = serve("replay", ReplayIntake, plan, folder, progress) if config.replay.server else None
    actors = []
    for number in range(0 if plan.offline else config.actors.processes):
        name = f"actor-{number}"
        envs = range(number * plan.envs_per_actor, (number + 1) * plan.envs_per_actor, plan.width)
        states = {i: state for i, state in saved.get("loops", {}).items() if i in envs}
        arguments = name, plan.scene, envs, config.algo.rollout, seed, plan.off_policy
        handles = learner, replay or learner, servers
        actors.append(serve(name, Actor, *arguments, *handles, config.actors.groups, states))
    peers = Peers(
        {key: plan.scene.services[key] for key, x in config.services.items() if has_state(x.cls)},
        actors if has_state(plan.scene.loop.cls) else [],
        serve("evaluator", Evaluator, *_evaluator(plan)) if config.eval.every else None,
        replay,
    )
    for rank in range(1, config.learners.count):
        following = folder / RANKS, rank, plan.threads
        parts.append(Part(f"{LEARNER}-{rank}", _follow, following, {}, served=False))
    serve(LEARNER, Trainer, plan, folder, peers, progress, start)
    return parts


async def _follow(folder: Path, rank: int, threads: int) -> None:
    """On a thread of its own, even inline, because it blocks until rank 0 calls."""
    torch.set_num_threads(threads)
    with contextlib.closing(Worker()) as worker:
        await worker.run(LearnerGroup.follow, folder, rank)


def evaluation_parts(plan: Plan, saved: Checkpoint, video: str | None) -> list[Part]:
    call = Handle("evaluator", Evaluator).evaluate
    return [
        *_services(plan, saved),
        Part("evaluator", Evaluator, _evaluator(plan), {}, served=True),
        Part(EVALUATION, call, (weights_of(saved), saved["loops"], video), {}, served=False),
    ]


def _services(plan: Plan, saved: Checkpoint) -> list[Part]:
    states = saved.get("services", {})
    return [
        Part(service_part(name), cls, (), kwargs, served=True, state=states.get(name))
        for name, (cls, kwargs) in plan.config.services.items()
    ]


def _evaluator(plan: Plan) -> tuple[Any, ...]:
    return plan.scene, plan.config.eval, plan.env_count, plan.envs_per_actor, plan.config.seed

"""The parts of a training run and of an evaluation, and the handles between them."""

from pathlib import Path
from typing import Any

from asyncrl import seeds
from asyncrl.launch.part import Part
from asyncrl.loops.actor import Actor
from asyncrl.loops.evaluator import Evaluator
from asyncrl.models import ModelServer
from asyncrl.rpc import Handle, Remote
from asyncrl.rpc.remote import has_state
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.training.intake import ReplayIntake
from asyncrl.training.keeper import Peers
from asyncrl.training.plan import Plan, service_part, weights_of
from asyncrl.training.progress import Progress
from asyncrl.training.trainer import Trainer

LEARNER = "learner"
EVALUATION = "evaluation"


def training_parts(
    plan: Plan, folder: Path, progress: Progress, checkpoint: Path | None, saved: Checkpoint
) -> list[Part]:
    """`saved` is what a resumed run's services and Loops start from."""
    config, parts = plan.config, _services(plan, saved)

    def serve(name: str, cls: type[Remote], *args: Any) -> Handle:
        parts.append(Part(name, cls, args, {}, served=True))
        return Handle(name, cls)

    # Another seed after a resume, or the envs would replay the run's first episodes.
    seed = seeds.derive(config.seed, progress.env_steps)
    learner, server = Handle(LEARNER, Trainer), None
    if plan.inference == "server":
        placing = plan.device, plan.threads, seed
        server = serve("model-server", ModelServer, plan.scene.model, learner, *placing)
    replay = serve("replay", ReplayIntake, plan, folder, progress) if config.replay.server else None
    actors = []
    for number in range(config.actors.processes):
        name = f"actor-{number}"
        envs = range(number * plan.envs_per_actor, (number + 1) * plan.envs_per_actor, plan.width)
        states = {i: state for i, state in saved.get("loops", {}).items() if i in envs}
        arguments = name, plan.scene, envs, config.algo.rollout, seed, plan.off_policy
        handles = learner, replay or learner, server
        actors.append(serve(name, Actor, *arguments, *handles, config.actors.groups, states))
    peers = Peers(
        {key: plan.scene.services[key] for key, x in config.services.items() if has_state(x.cls)},
        actors if has_state(plan.scene.loop.cls) else [],
        serve("evaluator", Evaluator, *_evaluator(plan)) if config.eval.every else None,
        replay,
    )
    serve(LEARNER, Trainer, plan, folder, peers, progress, checkpoint)
    return parts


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

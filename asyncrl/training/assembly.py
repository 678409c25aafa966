"""Builds the Learner of a run as it starts or resumes, with its models and their weights."""

import functools
import os
from pathlib import Path
from typing import Any

from asyncrl.attributes.kinds import home_of
from asyncrl.compute import devices
from asyncrl.construction import construct
from asyncrl.learners import LearnerGroup
from asyncrl.learners.learner import as_given
from asyncrl.models import OffPolicyModel
from asyncrl.policy.weights import load_weights
from asyncrl.rpc.services import blocking
from asyncrl.runs import checkpoints
from asyncrl.training.attempt import Attempt

_A_YEAR = 365 * 86_400.0


def make_learner(attempt: Attempt, saved: checkpoints.Checkpoint) -> Any:
    plan, start, config, spec = attempt.plan, attempt.start, attempt.plan.config, attempt.plan.spec
    models = {policy: model_spec.build() for policy, model_spec in spec.models.items()}
    for policy, origin in () if isinstance(start, Path) else start.items():
        load_weights(models[policy], checkpoints.read(origin.path), origin, whole=False)
    likes = {k: x for k, (x, _) in saved.get("opponents", {}).items()} | saved.get("copies", {})
    added = {name: spec.models[like].build() for name, like in likes.items()}
    arguments = as_given(models), config.algo
    algorithm = functools.partial(construct, plan.algorithm, {"services": blocking(spec.services)})
    if (count := config.learners.count) == 1:
        learner: Any = algorithm(*arguments, devices.deal(plan.device, 0))
    else:
        placing: Any = {"timeout": spec.timeout or _A_YEAR, "folder": attempt.folder / "ranks"}
        # Shipped code keeps the ranks equal by itself, so it need not pay for comparing them.
        is_shipped = home_of(plan.algorithm) == "asyncrl" and not config.model.encoder
        placing["equalize"] = bool(config.callbacks) or not is_shipped
        if plan.nodes > 1:
            placing["loopback"] = False
            os.environ.update(config.network.environment())
        learner = LearnerGroup(algorithm, *arguments, plan.device, count=count, **placing)
    learner._own_attributes()  # So that what a callback changes at the start counts as changed.
    learner.accelerate(False, plan.precision)
    for name, model in added.items():
        if name not in learner.modules:
            learner.add_module(name, model)
    if saved:
        learner.load_state_dict(saved["learner"])
    for policy in models if spec.source.agents else ():
        learner.freeze_module(policy, policy in spec.frozen)
    for policy, model in models.items():
        if isinstance(model, OffPolicyModel):
            if policy not in spec.frozen:
                model.env_steps.fill_(attempt.progress.env_steps)
            model.env_count.fill_(plan.env_count * spec.seats(policy))
    return learner

"""Names the settings that were changed from their defaults, and that nothing in the run reads."""

from gymnasium.spaces import Box

from asyncrl.algorithms.alphazero import AlphaZero
from asyncrl.algorithms.bc import BC
from asyncrl.algorithms.crossq import CrossQ
from asyncrl.algorithms.td3bc import TD3BC
from asyncrl.algorithms.tqc import TQC
from asyncrl.algorithms.xqc import XQC
from asyncrl.attributes.kinds import home_of
from asyncrl.config.plan import Plan
from asyncrl.data import leaves
from asyncrl.models import ActorCritic
from asyncrl.spaces import as_nest

_NEVER_READ: dict[type, tuple[str, ...]] = {
    AlphaZero: ("algo.tau", "algo.target_every", "algo.n_step", "algo.random_steps"),
    BC: ("algo.gamma",),
    CrossQ: ("algo.tau", "algo.target_every"),
    TD3BC: ("algo.noise", "algo.ou_theta", "algo.sde", "algo.sde_steps", "model.log_std"),
    TQC: ("algo.loss",),
    XQC: ("algo.loss",),
}
"""The settings that an algorithm inherits and never reads."""


def note_idle_settings(plan: Plan) -> None:
    read = _read_by_the_run(plan)
    if home_of(plan.algorithm) == "asyncrl":  # A subclass may read any of them.
        read |= _read_by_shipped_code(plan)
    for key in (key for key, is_read in read.items() if not is_read):
        group_name, _, name = key.partition(".")
        group = getattr(plan.config, group_name)
        if getattr(group, name, None) != getattr(type(group), name, None):
            plan.notes.append(f"{key} has no effect with these settings.")
    policies = plan.config.policies if isinstance(plan.config.policies, dict) else {}
    for name, policy in policies.items():
        if policy.init_policy and not (policy.init_from or plan.config.init_from):
            plan.notes.append(f"policies.{name}.init_policy has no effect without an init_from.")


def _read_by_the_run(plan: Plan) -> dict[str, bool]:
    config, stop, algo = plan.config, plan.config.stop, plan.config.algo
    has_an_end = bool(stop.schedule_steps or stop.steps or stop.seconds)
    vectorises = config.env.backend in ("vector", "envpool")
    read = {
        "algo.lr_schedule": has_an_end,
        "algo.clip_schedule": has_an_end,
        # A factory makes its env itself.
        "env.backend": plan.spec.source.vector or not vectorises,
        "model.lora_alpha": config.model.lora_rank > 0,
        "model.lora_targets": config.model.lora_rank > 0,
    }
    if not plan.off_policy:
        return read
    sde = getattr(algo, "sde", False)
    return read | {
        "replay.alpha": config.replay.prioritized,
        "replay.beta": config.replay.prioritized,
        "algo.ou_theta": getattr(algo, "noise", "ou") == "ou",
        "algo.sde_steps": sde,
        "model.log_std": sde,
        "model.shared": False,
        "algo.n_step": not config.replay.her or algo.n_step == 1,
    }


def _read_by_shipped_code(plan: Plan) -> dict[str, bool]:
    algo = plan.config.algo
    actions = (as_nest(model.spaces.action) for model in plan.spec.models.values())
    has_boxes = any(isinstance(x, Box) for _, x in leaves(tuple(actions)))
    is_actor_critic = issubclass(plan.algorithm.Model, ActorCritic)
    # With gSDE, only SAC and its kin have a deviation to learn.
    learns_sde = getattr(algo, "sde", False) and hasattr(algo, "learn_temperature")
    return {
        "model.shared": is_actor_critic,
        "model.log_std": (is_actor_critic and has_boxes) or learns_sde,
        "algo.learn_std": has_boxes,
        "algo.shift": plan.sees_images and not plan.config.model.recurrent,
        "algo.memory_size": plan.config.model.recurrent,
        "algo.noise_steps": getattr(algo, "noise_final_std", None) is not None,
        "algo.target_noise_clip": bool(getattr(algo, "target_noise", 0)),
        "algo.target_entropy": getattr(algo, "learn_temperature", False),
    } | dict.fromkeys(_NEVER_READ.get(plan.algorithm, ()), False)

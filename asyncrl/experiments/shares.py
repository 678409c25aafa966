"""How many trials a machine runs at once, and which cores and GPUs each gets."""

import os
from collections.abc import Sequence
from typing import TypeVar

from asyncrl import cpu
from asyncrl.compute import devices
from asyncrl.config.plan import Plan
from asyncrl.replay import memory

T = TypeVar("T")

_BYTES_BESIDE_REPLAY = 1 << 30


def count_slots(plans: Sequence[Plan]) -> int:
    """As many of the largest as fit in the cores, the memory and the GPUs."""
    return max(min(map(_fitting, plans)), 1)


def _fitting(plan: Plan) -> int:
    config = plan.config
    if plan.spec.source.text and plan.device == "cpu":
        return 1  # A language model uses every core, and much of the memory.
    # Actors and learners wait for each other, so the busier side is what needs the cores.
    # A trial spreads its envs only over the cores that it is given.
    actors = plan.values["actors"]["processes"] * (config.launcher != "inline")
    cores = max(actors, config.learners.count * (config.learners.threads or 1))
    steps = min(plan.capacity, config.stop.steps or plan.capacity) * plan.off_policy
    size = _BYTES_BESIDE_REPLAY + (steps and steps * plan.step_bytes)
    limits = [cpu.cores() // cores, memory.total() // size]
    if plan.device != "cpu":
        gpus = 1 if ":" in plan.device else devices.count_of(plan.device)
        limits.append(gpus // config.learners.count)
    return min(limits)


def cores_of(slot: int, slots: int) -> list[int]:
    """Empty if the slot has them all, or if the system cannot hold a process to some."""
    if slots == 1 or not hasattr(os, "sched_setaffinity"):
        return []
    own = _share(sorted(os.sched_getaffinity(0)), slot, slots, least=1)
    return own[: -(-cpu.cores() // slots)]  # A container may see more than it can use.


def gpu_environment(plans: Sequence[Plan], slot: int, slots: int) -> dict[str, str]:
    """Shows a slot only its own GPUs, unless a trial names one."""
    if {plan.device for plan in plans} - {"cpu"} != {"cuda"}:
        return {}
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = named.split(",") if named else list(map(str, range(devices.count_of("cuda"))))
    least = max(plan.config.learners.count for plan in plans)
    return {"CUDA_VISIBLE_DEVICES": ",".join(_share(gpus, slot, slots, least))}


def _share(items: list[T], slot: int, slots: int, least: int) -> list[T]:
    """Equal shares, which overlap only if there are too few items."""
    size = max(len(items) // slots, least)
    return [items[(slot * size + i) % len(items)] for i in range(size)]

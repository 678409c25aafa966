"""A run's replay: a buffer for each trained policy, with its sampler and its files on disk."""

import asyncio
import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from asyncrl import seeds
from asyncrl.compute import devices
from asyncrl.config.plan import Plan
from asyncrl.config.sampling import make_sampler, reading
from asyncrl.data import Batch, Nest, map_nest
from asyncrl.families.source import Setup
from asyncrl.launch.heartbeat import excused
from asyncrl.replay import Buffer, Sampler, packed_info
from asyncrl.replay.tensor_buffer import TensorBuffer
from asyncrl.rpc import Remote, remote
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.worker import WorkerInTurns
from asyncrl.runs import checkpoints
from asyncrl.runs.replay_file import ReplayFiles

_UNSAVED_BYTES = 32e6
"""New steps are written once there are this many, so that little is left for a preemption."""
_DEVICE_SHARE = 0.4
"""Replay may take this much of a device's free memory. A pool that grows is briefly there twice."""


class ReplayStore(Remote):
    """A collector that is also one of these calls `_insert`. The `ReplaySource` calls the rest."""

    def __init__(self, setup: Setup) -> None:
        plan, replay = setup.plan, setup.plan.config.replay
        options: dict[str, Any] = reading(plan) | {"alpha": replay.alpha * replay.prioritized}
        kind = TensorBuffer if plan.steps_in_learner else Buffer
        options["device"] = _device(plan)
        self._buffers: dict[str, Buffer] = {}
        self._samplers: dict[str, Any] = {}
        for policy in plan.spec.trained:
            seed = seeds.derive(plan.config.seed, "replay", policy, setup.env_steps)
            self._buffers[policy] = kind(plan.capacity, seed=seed, **options)
            if replay.sampler:
                self._samplers[policy] = make_sampler(plan, policy, self._buffers[policy], seed)
        self._has_services = bool(plan.spec.services)
        self._sampling = asyncio.Lock()
        """Nothing is inserted while a sampler waits for a service."""
        self._files = ReplayFiles(setup.run_dir, plan.values, setup.env_steps)
        for state in self._files.read():
            for policy, buffer in self._buffers.items():
                buffer.extend(_with_room_for_info(state.get(policy, {}), plan))
        for policy, priorities in self._files.priorities().items():
            if policy in self._buffers:
                self._buffers[policy].set_priorities(priorities)
        self._saved = {
            k: min(self._files.saved_steps(k), x.inserted) for k, x in self._buffers.items()
        }
        """How many of each buffer's inserted steps are in files."""
        self._most_unsaved = _UNSAVED_BYTES / plan.step_bytes if replay.save else math.inf
        self._restored = min(map(len, self._buffers.values()))
        if replay.sampler and has_state(replay.sampler.cls) and setup.checkpoint:
            states = checkpoints.read(setup.checkpoint).get("samplers", {})
            for policy in self._samplers.keys() & states.keys():  # Others are new, or now frozen.
                self._samplers[policy].load_state_dict(states[policy])

    @remote
    async def sampler_states(self) -> dict[str, Any]:
        return checkpoints.snapshot({k: x.state_dict() for k, x in self._samplers.items()})

    @remote
    async def restored(self) -> int:
        return self._restored

    @remote
    async def sample(self, count: int, size: int, beta: float) -> dict[str, Batch]:
        """`count` minibatches along a new first axis, for each policy that has any steps."""
        if not self._samplers:
            return {k: x.sample(count, size, beta=beta) for k, x in self._buffers.items() if x}

        def sample() -> dict[str, Batch]:
            return {
                k: _stacked(x, count, size, beta) for k, x in self._samplers.items() if x.replay
            }

        if not self._has_services:
            return sample()
        with contextlib.closing(WorkerInTurns()) as worker:
            async with self._sampling:
                return await worker.run(sample)

    @remote
    async def update_priorities(self, by_policy: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
        for policy, (ids, priorities) in by_policy.items():
            self._buffers[policy].update_priorities(ids, priorities)

    @remote
    async def mark(self, env_steps: int) -> None:
        """Write the new steps, for a checkpoint that is saved between the periodic ones."""
        self._save_new_steps()
        self._files.label(env_steps)

    @remote
    async def save(self, env_steps: int) -> None:
        if any(self._buffers.values()):
            self._save_new_steps()
            held = {policy: len(buffer) for policy, buffer in self._buffers.items()}
            priorities = {k: x.priorities().astype("float32") for k, x in self._buffers.items()}
            with excused():
                self._files.commit(env_steps, held, priorities)

    def _unsaved(self) -> dict[str, int]:
        return {k: min(x.inserted - self._saved[k], len(x)) for k, x in self._buffers.items()}

    def _save_new_steps(self) -> None:
        if any((counts := self._unsaved()).values()):
            state = {key: self._buffers[key].state_dict(count) for key, count in counts.items()}
            with excused():
                self._files.add(state, counts)
            self._saved = {policy: buffer.inserted for policy, buffer in self._buffers.items()}

    def _insert(self, blocks: Iterable[tuple[str, Batch]]) -> None:
        for policy, block in blocks:
            self._buffers[policy].insert(block)
        if max(self._unsaved().values()) > self._most_unsaved:
            self._save_new_steps()


def _with_room_for_info(state: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Saved steps with the fields of new ones. A run may take up hindsight, or drop it, later."""
    if not state:
        return state
    fields = dict(state["fields"])
    saved = fields.pop(packed_info.KEY, np.zeros((len(fields["reward"]), 0), np.uint8))
    if packer := plan.spec.info_packer:
        fields[packed_info.KEY] = np.pad(saved, [(0, 0), (0, max(packer.size - saved.shape[1], 0))])
    return state | {"fields": fields}


def _stacked(sampler: Sampler, count: int, size: int, beta: float) -> Batch:
    sampler.beta, name = beta, f"{type(sampler).__name__}.sample"
    each = [sampler.sample(size) for _ in range(count)]
    if not all(isinstance(batch, Mapping) and "reward" in batch for batch in each):
        raise TypeError(f"{name} must give a Batch with a reward, but gave {each[0]!r:.80}.")
    try:
        stacked = Batch(map_nest(_stack, *each))
    except ValueError as error:
        raise ValueError(
            f"{name} must give the same fields and shapes each time: {error}"
        ) from None
    for key in stacked.keys() & {"reward", "discount", "weight"}:
        stacked[key] = stacked[key].astype(np.float32)
    return stacked


def _stack(*each: Nest) -> Nest:
    return torch.stack(each) if isinstance(each[0], torch.Tensor) else np.array(each)


def _device(plan: Plan) -> str | None:
    """Replay's observations are also kept on the device, if they fit and only it reads them."""
    config = plan.config
    if plan.steps_in_learner:
        return devices.deal(plan.device, 0)
    on_host = config.replay.server or config.replay.sampler or config.learners.count > 1
    if plan.device == "cpu" or on_host:
        return None
    device = torch.device(devices.deal(plan.device, 0))
    size, free = plan.capacity * plan.step_bytes, devices.free_bytes(device)
    fits = size <= _DEVICE_SHARE * free
    where = (
        f"are on {device}" if fits else f"stay on the host: {device} has {free / 1e6:,.0f} MB free"
    )
    print(f"Replay's {size / 1e6:,.0f} MB {where}.", flush=True)
    return str(device) if fits else None

"""A run's replay: a buffer for each trained policy, with its sampler and its files on disk."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from asyncrl import seeds
from asyncrl.compute import devices
from asyncrl.config.plan import Plan
from asyncrl.config.sampling import make_sampler, reading
from asyncrl.data import Batch, Nest, map_nest
from asyncrl.families.source import Setup
from asyncrl.replay import Buffer, Sampler, packed_info
from asyncrl.replay.tensor_buffer import TensorBuffer
from asyncrl.rpc import Remote, remote
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.worker import Worker, WorkerInTurns
from asyncrl.runs import checkpoints
from asyncrl.runs.replay_file import ReplayFiles

_UNSAVED_BYTES = 32e6
"""New steps are written once there are this many, so that little is left for a preemption."""
_DEVICE_SHARE = 0.4
"""Replay may take this much of a device's free memory. A pool that grows is briefly there twice."""

T = TypeVar("T")


class ReplayStore(Remote):
    """A collector that is also one of these calls `_insert`. The `ReplaySource` calls the rest."""

    def __init__(self, setup: Setup, shard: int = 0) -> None:
        plan, replay = setup.plan, setup.plan.config.replay
        options: dict[str, Any] = reading(plan) | {"alpha": replay.alpha * replay.prioritized}
        kind = TensorBuffer if plan.steps_in_learner else Buffer
        options["device"] = _device(plan)
        self._buffers: dict[str, Buffer] = {}
        self._samplers: dict[str, Any] = {}
        self._names = {x: f"{x}/{shard}" if shard else x for x in plan.spec.trained}
        """By policy, a name that no other shard has."""
        for policy in plan.spec.trained:
            seed = seeds.derive(plan.config.seed, "replay", self._names[policy], setup.env_steps)
            self._buffers[policy] = kind(plan.capacity_of(shard), seed=seed, **options)
            if replay.sampler:
                self._samplers[policy] = make_sampler(plan, policy, self._buffers[policy], seed)
        self._has_services = bool(plan.spec.services)
        self._sampling = asyncio.Lock()
        """Nothing is inserted while a sampler waits for a service."""
        self._files = ReplayFiles(setup.run_dir, plan.values, setup.env_steps, shard)
        self._disk = Worker(threaded=plan.config.launcher != "inline")
        """It alone changes the files, in the order in which it is asked."""
        self._writing: asyncio.Future[None] | None = None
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
            for policy, sampler in self._samplers.items():
                if self._names[policy] in states:  # Or the policy is new.
                    sampler.load_state_dict(states[self._names[policy]])

    @remote
    async def sampler_states(self) -> dict[str, Any]:
        states = {self._names[k]: x.state_dict() for k, x in self._samplers.items()}
        return checkpoints.snapshot(states)

    @remote
    async def restored(self) -> int:
        return self._restored

    @remote
    async def sample(self, count: int, size: int, beta: float) -> dict[str, Batch]:
        """`count` minibatches along a new first axis, for each policy that has any steps."""
        if not self._samplers:
            return {k: x.sample(count, size, beta=beta) for k, x in self._buffers.items() if x}
        return await self._sampled(
            lambda: {
                k: _stacked(x, count, size, beta) for k, x in self._samplers.items() if x.replay
            }
        )

    @remote
    async def update_priorities(self, by_policy: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
        for policy, (ids, priorities) in by_policy.items():
            self._buffers[policy].update_priorities(ids, priorities)

    @remote
    async def mark(self, env_steps: int) -> None:
        """Write the new steps, for a checkpoint that is saved between the periodic ones."""
        await asyncio.gather(self._save_new_steps(), self._write(self._files.label, env_steps))

    @remote
    async def save(self, env_steps: int) -> None:
        if any(self._buffers.values()):
            held = {policy: len(buffer) for policy, buffer in self._buffers.items()}
            priorities = {k: x.priorities().astype("float32") for k, x in self._buffers.items()}
            added = self._save_new_steps()
            await asyncio.gather(
                added, self._write(self._files.commit, env_steps, held, priorities)
            )

    async def _sampled(self, sample: Callable[[], T]) -> T:
        """Run the samplers, on a thread from which they can wait for a service if there is one."""
        if not (self._has_services and self._samplers):
            return sample()
        with contextlib.closing(WorkerInTurns()) as worker:
            async with self._sampling:
                return await worker.run(sample)

    def _unsaved(self) -> dict[str, int]:
        return {k: min(x.inserted - self._saved[k], len(x)) for k, x in self._buffers.items()}

    def _save_new_steps(self) -> asyncio.Future[None]:
        """Copy the new steps now, and start to write them."""
        if not any((counts := self._unsaved()).values()):
            return self._write(lambda: None)
        state = {key: self._buffers[key].state_dict(count) for key, count in counts.items()}
        self._saved = {policy: buffer.inserted for policy, buffer in self._buffers.items()}
        return self._write(self._files.add, state, counts)

    def _write(self, work: Callable[..., None], *args: object) -> asyncio.Future[None]:
        """Queue work for the disk. It is done only if all earlier work was, and is never undone."""
        earlier = self._writing

        async def write() -> None:
            if earlier:
                await earlier
            await self._disk.run(work, *args)

        self._writing = asyncio.ensure_future(write())
        return asyncio.shield(self._writing)

    async def _insert(self, blocks: Iterable[tuple[str, Batch]]) -> None:
        for policy, block in blocks:
            self._buffers[policy].insert(block)
        if max(self._unsaved().values()) > self._most_unsaved:
            earlier = self._writing
            self._save_new_steps().cancel()  # Whoever waits for the next write hears of a failure.
            if earlier:  # A slow disk must hold up the actors, or the copies would pile up.
                await asyncio.shield(earlier)


def _with_room_for_info(state: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Saved steps with the fields of new ones. A run may take up hindsight, or drop it, later."""
    if not state:
        return state
    fields = dict(state["fields"])
    saved = fields.pop(packed_info.KEY, np.zeros((len(fields["reward"]), 0), np.uint8))
    if packer := plan.spec.info_packer:
        fields[packed_info.KEY] = np.pad(saved, [(0, 0), (0, max(packer.size - saved.shape[1], 0))])
    return state | {"fields": fields}


def checked_samples(sampler: Sampler, sizes: list[int], beta: float) -> list[Batch]:
    """The sampler's minibatches of these sizes."""
    sampler.beta, name = beta, f"{type(sampler).__name__}.sample"
    each = [sampler.sample(size) for size in sizes]
    if not all(isinstance(batch, Mapping) and "reward" in batch for batch in each):
        raise TypeError(f"{name} must give a Batch with a reward, but gave {each[0]!r:.80}.")
    each = [Batch(batch) for batch in each]
    for batch in each:
        for key in batch.keys() & {"reward", "discount", "weight"}:
            batch[key] = np.asarray(batch[key], np.float32)
    return each


def _stacked(sampler: Sampler, count: int, size: int, beta: float) -> Batch:
    each = checked_samples(sampler, [size] * count, beta)
    try:
        return Batch(map_nest(_stack, *each))
    except ValueError as error:
        name = type(sampler).__name__
        raise ValueError(
            f"{name}.sample must give the same fields and shapes each time: {error}"
        ) from None


def _stack(*each: Nest) -> Nest:
    return torch.stack(each) if isinstance(each[0], torch.Tensor) else np.array(each)


def _device(plan: Plan) -> str | None:
    """Replay's observations are also kept on the device, if they fit and only it reads them."""
    config = plan.config
    if plan.steps_in_learner:
        return devices.deal(plan.device, 0)
    on_host = plan.layout().shards or config.replay.sampler or config.learners.count > 1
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

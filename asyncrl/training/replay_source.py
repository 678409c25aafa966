"""Replay in a run: the batch source that fills it, and the learner's samples of it."""

import asyncio
import math
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from asyncrl import seeds
from asyncrl.compute import devices
from asyncrl.config.plan import Plan
from asyncrl.config.sampling import make_sampler, reading
from asyncrl.data import Batch, stack
from asyncrl.launch.heartbeat import excused
from asyncrl.learners import OffPolicyLearner
from asyncrl.learners.learner import has_bonus
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.planning.feasibility import step_bytes
from asyncrl.replay import Replay, Sampler, fragments, packed_info, ragged
from asyncrl.rpc import remote
from asyncrl.rpc.remote import has_state
from asyncrl.runs import checkpoints
from asyncrl.runs.replay_file import ReplayFiles
from asyncrl.training.attempt import Attempt
from asyncrl.training.batch_source import BatchSource
from asyncrl.training.progress import fraction_done

_UNSAVED_BYTES = 32e6
"""New steps are written once there are this many, so that little is left for a preemption."""
_DEVICE_SHARE = 0.4
"""Of a device's free memory, the most for replay. A pool that grows is there twice for a moment."""


class ReplaySource(BatchSource):
    """The queue is its rate limiter: each round pays for its updates."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        plan, folder, progress = attempt.plan, attempt.run, attempt.progress
        algo, replay = plan.config.algo, plan.config.replay
        options: dict[str, Any] = reading(plan) | {"device": _frames_device(plan)}
        options["alpha"] = replay.alpha * replay.prioritized
        self._replays: dict[str, Replay] = {}
        self._samplers: dict[str, Any] = {}
        self._keeps_next_obs = has_bonus(plan.algorithm) and algo.normalize_reward
        for policy in plan.spec.trained:
            seed = seeds.derive(plan.config.seed, "replay", policy, progress.env_steps)
            self._replays[policy] = Replay(plan.capacity, seed=seed, **options)
            if replay.sampler:
                buffer = self._replays[policy].buffer
                self._samplers[policy] = make_sampler(plan, policy, buffer, seed)
        self._buffers = {policy: x.buffer for policy, x in self._replays.items()}
        self._files = ReplayFiles(folder, plan.values, progress.env_steps)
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
        self._most_unsaved = _UNSAVED_BYTES / step_bytes(plan) if replay.save else math.inf
        self._restored = min(map(len, self._buffers.values()))
        if replay.sampler and has_state(replay.sampler.cls) and isinstance(attempt.start, Path):
            states = checkpoints.read(attempt.start).get("samplers", {})
            for policy in self._samplers.keys() & states.keys():  # Others are new, or now frozen.
                self._samplers[policy].load_state_dict(states[policy])

    @remote
    async def take(self) -> dict[str, Any]:
        taken = await super().take()
        for batch in () if self._keeps_next_obs else taken["batches"].values():
            del batch["next_obs"]  # The learner reads a round only for its counts and statistics.
        return taken

    @remote
    async def sampler_states(self) -> dict[str, Any]:
        return checkpoints.snapshot({k: x.state_dict() for k, x in self._samplers.items()})

    @remote
    async def restored(self) -> int:
        return self._restored

    @remote
    async def sample(self, count: int, size: int, beta: float) -> dict[str, Batch]:
        """Of each policy that has any steps."""
        if self._samplers:
            return {k: _lot(x, count, size, beta) for k, x in self._samplers.items() if x.replay}
        return {k: await x.sample(size, beta, count) for k, x in self._replays.items() if x.buffer}

    @remote
    async def update_priorities(self, errors: dict[str, Any]) -> None:
        for policy, (ids, priorities) in errors.items():
            await self._replays[policy].update_priorities(ids, priorities)

    @remote
    async def mark(self, env_steps: int) -> None:
        """So that the best checkpoint, which is saved between the others, has its steps too."""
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

    async def _keep(self, shipment: list[fragments.Fragment]) -> None:
        if self._ragged:
            for policy, part in (each for x in shipment for each in x.steps.items()):
                for block in ragged.blocks(part):
                    await self._replays[policy].insert(block)
        else:
            await self._replays[DEFAULT_MODULE].insert(Batch(fragments.join(shipment)))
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


def _lot(sampler: Sampler, count: int, size: int, beta: float) -> Batch:
    """So many minibatches, along a new first axis."""
    sampler.beta, name = beta, f"{type(sampler).__name__}.sample"
    each = [sampler.sample(size) for _ in range(count)]
    if not all(isinstance(batch, Mapping) and "reward" in batch for batch in each):
        raise TypeError(f"{name} must give a Batch with a reward, but gave {each[0]!r:.80}.")
    try:
        lot = Batch(stack(each))
    except ValueError as error:
        raise ValueError(
            f"{name} must give the same fields and shapes each time: {error}"
        ) from None
    for key in lot.keys() & {"reward", "discount", "weight"}:
        lot[key] = lot[key].astype(np.float32)
    return lot


def _frames_device(plan: Plan) -> str | None:
    """Replay's observations are also kept on the device, if they fit and only it reads them."""
    config = plan.config
    on_host = config.replay.server or config.replay.sampler or config.learners.count > 1
    if plan.device == "cpu" or on_host:
        return None
    device = torch.device(devices.deal(plan.device, 0))
    size, free = plan.capacity * step_bytes(plan), devices.free_bytes(device)
    fits = size <= _DEVICE_SHARE * free
    where = (
        f"are on {device}" if fits else f"stay on the host: {device} has {free / 1e6:,.0f} MB free"
    )
    print(f"Replay's {size / 1e6:,.0f} MB {where}.", flush=True)
    return str(device) if fits else None


class ReplayPrefetcher:
    """While `run` runs, each `take` is followed by all of its `updates`.

    It alone changes and samples replay, in an order that does not depend on the learner's speed.
    """

    def __init__(
        self, plan: Plan, source: ReplaySource, learner: OffPolicyLearner, env_steps: int
    ) -> None:
        self._plan, self._source, self._learner, self._env_steps = plan, source, learner, env_steps
        self._fetched: asyncio.Queue[Any] = asyncio.Queue(1)
        self._errors: asyncio.Queue[Any] = asyncio.Queue()
        self._unanswered = 0
        """Lots whose priorities have yet to be updated."""

    async def run(self) -> NoReturn:
        algo, replay = self._plan.config.algo, self._plan.config.replay
        paying, done = min(await self._source.restored() - algo.learning_starts, 0), 0
        env_steps, stop = self._env_steps, self._plan.config.stop
        while True:
            taken = await self._source.take()
            progress = fraction_done(stop, env_steps, 0) if stop.steps else self._learner.progress
            env_steps += taken["env_steps"]
            paying += taken["env_steps"]
            # From the totals, so that fractions of an update add up exactly.
            due = math.floor(max(paying, 0) * algo.updates_per_step + 1e-9) - done
            done += due
            await self._fetched.put(taken | {"updates": due})
            for start in range(0, due, replay.prefetch):
                await self._update_priorities()
                beta = replay.beta + (1 - replay.beta) * progress
                count = min(replay.prefetch, due - start)
                await self._fetched.put(await self._source.sample(count, algo.batch_size, beta))

    async def _update_priorities(self) -> None:
        """With the errors of the lot before last, while the learner trains on the last."""
        self._unanswered += self._plan.config.replay.prioritized
        if self._unanswered > 2:
            await self._source.update_priorities(await self._errors.get())
            self._unanswered -= 1

    async def take(self) -> dict[str, Any]:
        return await self._fetched.get()

    async def updates(self, taken: dict[str, Any]) -> AsyncGenerator[dict[str, Batch], None]:
        replay = self._plan.config.replay
        for _ in range(0, taken["updates"], replay.prefetch):
            batches = {key: Batch(batch) for key, batch in (await self._fetched.get()).items()}
            yield batches
            if replay.prioritized:
                if not (errors := self._learner.take_priorities()) and batches:
                    raise RuntimeError(
                        "replay.prioritized needs priorities, but the loss called neither "
                        "self.regress nor self.prioritize on a batch with ids."
                    )
                self._errors.put_nowait(errors)

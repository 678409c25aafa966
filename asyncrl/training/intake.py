"""Where actors hand in fragments: inside the learner's part, or as the part named `replay`."""

import asyncio
from pathlib import Path
from time import perf_counter
from typing import Any

from asyncrl import seeds
from asyncrl.data import Batch
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.replay import fragments, ragged
from asyncrl.replay.buffer import Buffer
from asyncrl.replay.queue import FragmentQueue
from asyncrl.rpc import Remote, remote
from asyncrl.runs import replay_file
from asyncrl.tally import Tally
from asyncrl.training.plan import Plan
from asyncrl.training.progress import Progress

_SAVING_SHARE = 0.05
"""Of a run's time, the most that goes to saving replay before the end."""


class Intake(Remote):
    """The learner calls `take` for each round of steps, and `advance` once it has trained on it."""

    def __init__(self, plan: Plan, folder: Path, progress: Progress) -> None:
        patient = plan.config.algo.max_lag is not None
        self._queue = FragmentQueue(plan.fragments_per_batch, plan.lead, progress.version, patient)
        self._rollout, self._ragged = plan.config.algo.rollout, bool(plan.scene.source.agents)
        self._tally = Tally()
        self._actor_seconds: dict[str, dict[str, float]] = {}
        self._started = asyncio.Event()

    @remote
    async def admit(self, wanted: int) -> tuple[int, int]:
        self._started.set()
        return await self._queue.admit(wanted)

    @remote
    async def put(
        self, steps: Any, labels: Any, metrics: Any, actor: str, seconds: dict[str, float]
    ) -> None:
        if self._ragged:
            pairs = zip(labels, steps, strict=True)
            self._accept([fragments.Fragment(a, b, rows, range(0)) for (a, b), rows in pairs])
        else:
            self._accept(fragments.unpack(steps, labels))
        self._tally.merge(metrics, "loop/")
        self._actor_seconds[actor] = seconds

    @remote
    async def wait_for_actors(self) -> None:
        await self._started.wait()

    @remote
    async def take(self) -> dict[str, Any]:
        taken = await self._queue.get()
        if self._ragged:
            batches, count = ragged.join([x.steps for x in taken]), len(taken) * self._rollout
        else:
            batches = {DEFAULT_MODULE: fragments.join(taken)}
            count = fragments.count_steps(batches[DEFAULT_MODULE])
        return {
            "batches": batches,
            "env_steps": count,
            "episodes": [episode for fragment in taken for episode in fragment.episodes],
            "metrics": self._tally.take(),
            "actor_seconds": self._actor_seconds,
        }

    @remote
    async def advance(self) -> None:
        self._queue.advance()

    def _accept(self, shipment: list[fragments.Fragment]) -> None:
        self._queue.put(shipment)


class ReplayIntake(Intake):
    """It also keeps the steps. The queue is its rate limiter: each round pays for its updates."""

    def __init__(self, plan: Plan, folder: Path, progress: Progress) -> None:
        super().__init__(plan, folder, progress)
        algo, replay = plan.config.algo, plan.config.replay
        alpha, self._buffers = replay.alpha * replay.prioritized, {}
        for policy in plan.scene.trained:
            seed = seeds.derive(plan.config.seed, "replay", policy, progress.env_steps)
            self._buffers[policy] = Buffer(plan.capacity, algo.n_step, algo.gamma, alpha, seed)
        self._folder, self._next_save = folder, 0.0
        if replay_file.usable(folder, progress.env_steps):
            saved = replay_file.read(folder)
            for policy, buffer in self._buffers.items():
                buffer.load_state_dict(saved.pop(policy, {}))
        self._restored = min(map(len, self._buffers.values()))

    @remote
    async def restored(self) -> int:
        return self._restored

    @remote
    async def sample(self, count: int, size: int, beta: float) -> dict[str, Batch]:
        """Of each policy that has any steps."""
        return {key: x.sample(count, size, beta=beta) for key, x in self._buffers.items() if x}

    @remote
    async def update_priorities(self, errors: dict[str, Any]) -> None:
        for policy, (ids, priorities) in errors.items():
            self._buffers[policy].update_priorities(ids, priorities)

    @remote
    async def save(self, env_steps: int, last: bool) -> None:
        if any(self._buffers.values()) and (last or perf_counter() >= self._next_save):
            began, state = perf_counter(), {k: x.state_dict() for k, x in self._buffers.items()}
            replay_file.write(self._folder, env_steps, state)
            self._next_save = began + (perf_counter() - began) / _SAVING_SHARE

    def _accept(self, shipment: list[fragments.Fragment]) -> None:
        if self._ragged:
            for policy, part in (each for x in shipment for each in x.steps.items()):
                for block in ragged.blocks(part):
                    self._buffers[policy].insert(block)
        else:
            self._buffers[DEFAULT_MODULE].insert(steps := shipment[0].steps)
            del steps["next_obs"]  # The learner reads a round only for its counts and statistics.
        super()._accept(shipment)

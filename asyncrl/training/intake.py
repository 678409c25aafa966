"""Where actors hand in fragments: inside the learner's part, or as the part named `replay`."""

import asyncio
from pathlib import Path
from time import perf_counter
from typing import Any

from asyncrl import seeds
from asyncrl.data import Batch
from asyncrl.replay import fragments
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
        self._accept(fragments.unpack(steps, labels))
        self._tally.merge(metrics, "loop/")
        self._actor_seconds[actor] = seconds

    @remote
    async def wait_for_actors(self) -> None:
        await self._started.wait()

    @remote
    async def take(self) -> dict[str, Any]:
        taken = await self._queue.get()
        return {
            "steps": fragments.join(taken),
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
        seed = seeds.derive(plan.config.seed, "replay", progress.env_steps)
        alpha = replay.alpha * replay.prioritized
        self._buffer = Buffer(plan.capacity, algo.n_step, algo.gamma, alpha, seed)
        self._folder, self._next_save = folder, 0.0
        if replay_file.usable(folder, progress.env_steps):
            self._buffer.load_state_dict(replay_file.read(folder))
        self._restored = len(self._buffer)

    @remote
    async def restored(self) -> int:
        return self._restored

    @remote
    async def sample(self, count: int, size: int, beta: float) -> Batch:
        return self._buffer.sample(count, size, beta=beta)

    @remote
    async def update_priorities(self, ids: Any, priorities: Any) -> None:
        self._buffer.update_priorities(ids, priorities)

    @remote
    async def save(self, env_steps: int, last: bool) -> None:
        if len(self._buffer) and (last or perf_counter() >= self._next_save):
            began = perf_counter()
            replay_file.write(self._folder, env_steps, self._buffer.state_dict())
            self._next_save = began + (perf_counter() - began) / _SAVING_SHARE

    def _accept(self, shipment: list[fragments.Fragment]) -> None:
        steps = shipment[0].steps
        self._buffer.insert(steps)
        del steps["next_obs"]  # The learner reads a round only for its counts and statistics.
        super()._accept(shipment)

"""Where actors hand in fragments: inside the learner's part, or as the part named `replay`."""

import asyncio
import functools
from time import perf_counter
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.compute import devices
from asyncrl.data import Batch
from asyncrl.launch.launcher import silence_limit
from asyncrl.launch.pulse import excused
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.replay import fragments, ragged
from asyncrl.replay.buffer import Buffer
from asyncrl.replay.mirror import Mirror
from asyncrl.replay.queue import FragmentQueue
from asyncrl.rpc import Remote, remote
from asyncrl.runs import replay_file
from asyncrl.tally import Tally
from asyncrl.training.feasibility import step_bytes
from asyncrl.training.plan import Plan
from asyncrl.training.stage import Stage

_SAVING_SHARE = 0.05
"""Of a run's time, the most that goes to saving replay before the end."""
_DEVICE_SHARE = 0.4
"""Of a device's free memory, the most for replay. A pool that grows is there twice for a moment."""


class Intake(Remote):
    """The learner calls `take` for each round of steps, and `advance` once it has trained on it."""

    def __init__(self, stage: Stage) -> None:
        plan, progress = stage.plan, stage.progress
        self._lease = silence_limit(plan.scene.timeout)
        self._members: dict[str, str] = {}
        """The token of the process that is now each actor. Any other has been replaced."""
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        patient = plan.config.algo.max_lag is not None
        self._queue = FragmentQueue(plan.fragments_per_batch, plan.lead, progress.version, patient)
        self._rollout, self._ragged = plan.config.algo.rollout, bool(plan.scene.source.agents)
        self._tally = Tally()
        self._actor_seconds: dict[str, dict[str, float]] = {}
        self._started = asyncio.Event()

    @remote
    async def intake(self, method: str, *args: Any) -> Any:
        """Actors call `enter`, `stay`, `leave`, `admit` and `put` so, here or in the learner."""
        if method not in ("enter", "stay", "leave", "admit", "put"):
            raise ValueError(f"{method} is not for actors to call.")
        return await getattr(self, method)(*args)

    async def enter(self, actor: str, token: str) -> None:
        await self.leave(actor, self._members.get(actor, ""))
        self._members[actor] = token

    async def stay(self, actor: str, token: str) -> bool:
        """An actor on another machine calls this often. Nobody else would hear of its death."""
        if member := self._members.get(actor) == token:
            if expiry := self._expiries.pop(actor, None):
                expiry.cancel()
            if self._lease:
                loop = asyncio.get_running_loop()
                self._expiries[actor] = loop.call_later(self._lease, self._expire, actor)
        return member

    async def leave(self, actor: str, token: str) -> None:
        if self._members.get(actor) == token:
            self._dismiss(actor)

    async def admit(self, wanted: int, actor: str, token: str) -> tuple[int, int]:
        """No places means that the caller has been given up for dead."""
        self._started.set()
        member = self._members.get(actor) == token
        return await self._queue.admit(wanted, actor) if member else (0, 0)

    async def put(
        self, steps: Any, labels: Any, metrics: Any, seconds: Any, actor: str, token: str
    ) -> None:
        if self._members.get(actor) != token:
            return
        if self._ragged:
            pairs = zip(labels, steps, strict=True)
            shipment = [fragments.Fragment(a, b, rows, range(0)) for (a, b), rows in pairs]
        else:
            shipment = fragments.unpack(steps, labels)
        self._keep(shipment)
        self._queue.put(shipment, actor)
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

    def _keep(self, shipment: list[fragments.Fragment]) -> None:
        pass

    def _expire(self, actor: str) -> None:
        def unless_renewed(expiry: asyncio.TimerHandle = self._expiries[actor]) -> None:
            if self._expiries.get(actor) is expiry:
                print(f"{actor} has gone silent, so the run goes on without it.", flush=True)
                self._dismiss(actor)

        # This process may have been the slow one, with the actor's calls still unread.
        asyncio.get_running_loop().call_later(1, unless_renewed)

    def _dismiss(self, actor: str) -> None:
        del self._members[actor]
        if expiry := self._expiries.pop(actor, None):
            expiry.cancel()
        self._queue.dismiss(actor)


class ReplayIntake(Intake):
    """It also keeps the steps. The queue is its rate limiter: each round pays for its updates."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        plan, folder, progress = stage.plan, stage.run, stage.progress
        algo, replay = plan.config.algo, plan.config.replay
        alpha, self._buffers = replay.alpha * replay.prioritized, {}
        capacity, mirror = plan.capacity, _choose_mirror(plan)
        for policy in plan.scene.trained:
            seed = seeds.derive(plan.config.seed, "replay", policy, progress.env_steps)
            self._buffers[policy] = Buffer(capacity, algo.n_step, algo.gamma, alpha, seed, mirror)
        self._folder, self._values, self._next_save = folder, plan.values, 0.0
        if not replay_file.objection(folder, progress.env_steps, plan.values):
            saved = replay_file.read(folder)
            for policy, buffer in self._buffers.items():
                buffer.load_state_dict(saved.pop(policy, {}))
        self._restored = min(map(len, self._buffers.values()))

    @remote
    async def take(self) -> dict[str, Any]:
        taken = await super().take()
        for batch in taken["batches"].values():
            del batch["next_obs"]  # The learner reads a round only for its counts and statistics.
        return taken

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
            with excused():
                replay_file.write(self._folder, env_steps, self._values, state)
            self._next_save = began + (perf_counter() - began) / _SAVING_SHARE

    def _keep(self, shipment: list[fragments.Fragment]) -> None:
        if self._ragged:
            for policy, part in (each for x in shipment for each in x.steps.items()):
                for block in ragged.blocks(part):
                    self._buffers[policy].insert(block)
        else:
            self._buffers[DEFAULT_MODULE].insert(Batch(fragments.join(shipment)))


def _choose_mirror(plan: Plan) -> Any:
    """Replay's observations are also kept on the device, if they fit and only it reads them."""
    config = plan.config
    if plan.device == "cpu" or config.replay.server or config.learners.count > 1:
        return None
    device = torch.device(devices.deal(plan.device, 0))
    size, free = plan.capacity * step_bytes(plan), devices.free_bytes(device)
    fits = size <= _DEVICE_SHARE * free
    where = (
        f"are on {device}" if fits else f"stay on the host: {device} has {free / 1e6:,.0f} MB free"
    )
    print(f"Replay's {size / 1e6:,.0f} MB {where}.", flush=True)
    return functools.partial(Mirror, device) if fits else None

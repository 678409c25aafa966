"""The part named `learner`: it takes fragments in, trains, and gives weights out."""

import asyncio
import contextlib
import threading
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.data import Batch
from asyncrl.models import OffPolicyModel
from asyncrl.models.inference import Weights
from asyncrl.replay.fragments import Episode, count_steps
from asyncrl.rpc import Remote, remote
from asyncrl.rpc.tasks import until_done
from asyncrl.rpc.worker import offload
from asyncrl.runs import checkpoints
from asyncrl.training.intake import Intake, ReplayIntake
from asyncrl.training.journal import Journal
from asyncrl.training.keeper import Keeper, Peers
from asyncrl.training.plan import Plan, weights_of
from asyncrl.training.progress import Progress, fraction_done
from asyncrl.training.supply import ReplaySupply, Supply


class Trainer(Remote):
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        peers: Peers,
        progress: Progress,
        checkpoint: Path | None,
    ) -> None:
        """At step 0 only the weights of `checkpoint` are taken, and later all of its state."""
        config = plan.config
        torch.set_num_threads(plan.threads)
        seeds.seed_globals(seeds.derive(config.seed, "learner", progress.env_steps))
        self._model = plan.scene.model.build()
        saved = checkpoints.read(checkpoint) if checkpoint else None
        if saved:
            self._model.load_state_dict(weights_of(saved), strict=False)
        self._learner = plan.algorithm(self._model, config.algo, plan.device)
        if saved and progress.env_steps:
            self._learner.load_state_dict(saved["learner"])
        if isinstance(self._model, OffPolicyModel):
            self._model.env_steps.fill_(progress.env_steps)
            self._model.env_count.fill_(plan.env_count)
        self._stop, self._progress = config.stop, progress
        intake, supply = (ReplayIntake, ReplaySupply) if plan.off_policy else (Intake, Supply)
        self._intake = peers.intake or intake(plan, folder, progress)
        self._journal = Journal(folder, plan.name, config.run.log_seconds, progress)
        tally, peers = self._journal.tally, peers._replace(intake=self._intake)
        self._supply = supply(plan, self._intake, self._learner, tally)
        self._keeper = Keeper(plan, folder, peers, self._learner, progress, tally)
        self._weights = self._copy_weights()
        self._published = asyncio.Event()
        self._aborted = threading.Event()
        self._lap_began = 0.0

    async def main(self) -> None:
        try:
            reason = await until_done(self._train(), self._keeper.run(), self._supply.run())
        except asyncio.CancelledError:
            self._journal.write("interrupted")
            await self._keeper.save()
            raise
        self._journal.write("finished", reason)

    @remote
    async def admit(self, wanted: int) -> tuple[int, int]:
        return await self._intake.admit(wanted)

    @remote
    async def put(self, *shipment: Any) -> None:
        await self._intake.put(*shipment)

    @remote
    async def weights(self, have: int) -> tuple[int, Weights]:
        """The latest version, once it is newer than the one that the caller has."""
        while self._progress.version <= have:
            await self._published.wait()
        return self._progress.version, self._weights

    async def _train(self) -> str:
        progress = self._progress
        self._keeper.start_what_is_due()
        await self._intake.wait_for_actors()
        self._lap_began = perf_counter()
        while not (reason := progress.reason_to_stop(self._stop)):
            self._journal.write_if_due()
            self._keeper.start_what_is_due()
            self._lap("logging")
            try:
                async with asyncio.timeout(
                    self._stop.seconds and self._stop.seconds - progress.seconds
                ):
                    taken = await self._supply.take()
            except TimeoutError:
                continue
            finally:
                self._lap("waiting")
            await self._learn(taken)
            await self._intake.advance()
        await self._keeper.finish()
        return reason

    async def _learn(self, taken: dict[str, Any]) -> None:
        progress, steps = self._progress, Batch(taken["steps"])
        self._learner.progress = fraction_done(self._stop, progress.env_steps, progress.seconds)
        lags = progress.version - steps.version[0]
        self._journal.add_lags(lags.mean(), int(lags.max()))
        self._journal.tally.merge(taken["metrics"])
        self._journal.actor_seconds = taken["actor_seconds"]
        try:
            async with contextlib.aclosing(self._supply.batches(steps)) as batches:
                async for batch in batches:
                    await self._update(batch)
        except asyncio.CancelledError:
            self._count(steps, taken["episodes"])
            raise
        self._count(steps, taken["episodes"])
        self._weights = self._copy_weights()
        self._published.set()
        self._published.clear()

    async def _update(self, batch: Batch) -> None:
        update = asyncio.ensure_future(offload(self._learner.update, batch, self._aborted.is_set))
        try:
            await asyncio.shield(update)
        finally:
            # If cancelled, wait for the optimiser step in hand, so that what is saved is whole.
            if not update.done():
                self._aborted.set()
            for name, value in (await update).items():
                self._journal.tally.add(f"learner/{name}", value)

    def _count(self, steps: Batch, episodes: list[Episode]) -> None:
        self._progress.add(count_steps(steps), episodes, self._stop.window)
        self._progress.masked = "action_mask" in steps
        self._progress.updates = self._learner.updates
        self._lap("update")

    def _copy_weights(self) -> Weights:
        return {name: x.to("cpu", copy=True) for name, x in self._model.state_dict().items()}

    def _lap(self, stage: str) -> None:
        began, self._lap_began = self._lap_began, perf_counter()
        self._journal.learner_seconds[stage] += self._lap_began - began
        self._progress.seconds += self._lap_began - began

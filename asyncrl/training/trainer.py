"""The part named `learner`: it takes fragments in, trains, and gives weights out."""

import asyncio
import threading
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.data import Batch
from asyncrl.learners.learner import DEFAULT_MODULE
from asyncrl.models.inference import Weights
from asyncrl.replay import fragments
from asyncrl.replay.queue import FragmentQueue
from asyncrl.rpc import Remote, remote
from asyncrl.rpc.tasks import until_done
from asyncrl.rpc.worker import offload
from asyncrl.runs import checkpoints
from asyncrl.training.journal import Journal
from asyncrl.training.keeper import Keeper, Peers
from asyncrl.training.plan import Plan, weights_of
from asyncrl.training.progress import Progress, fraction_done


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
        self._learner = plan.algorithm(plan.scene.model.build(), config.algo, plan.device)
        self._model = self._learner.modules[DEFAULT_MODULE]
        if checkpoint and progress.env_steps:
            self._learner.load_state_dict(checkpoints.read(checkpoint)["learner"])
        elif checkpoint:
            self._model.load_state_dict(weights_of(checkpoints.read(checkpoint)), strict=False)
        self._stop, self._progress = config.stop, progress
        self._queue = FragmentQueue(plan.fragments_per_batch, config.algo.max_lag, progress.version)
        self._journal = Journal(folder, plan.name, config.run.log_seconds, progress)
        self._keeper = Keeper(plan, folder, peers, self._learner, progress, self._journal.tally)
        self._weights = self._copy_weights()
        self._published = asyncio.Event()
        self._started = asyncio.Event()
        self._aborted = threading.Event()
        self._lap_began = 0.0

    async def main(self) -> None:
        try:
            reason = await until_done(self._train(), self._keeper.run())
        except asyncio.CancelledError:
            self._journal.write("interrupted")
            await self._keeper.save()
            raise
        self._journal.write("finished", reason)

    @remote
    async def admit(self, wanted: int) -> tuple[int, int]:
        self._started.set()
        return await self._queue.admit(wanted)

    @remote
    async def put(
        self, steps: Any, labels: Any, metrics: Any, actor: str, seconds: dict[str, float]
    ) -> None:
        self._queue.put(fragments.unpack(steps, labels))
        self._journal.tally.merge(metrics, "loop/")
        self._journal.actor_seconds[actor] = seconds

    @remote
    async def weights(self, have: int) -> tuple[int, Weights]:
        """The latest version, once it is newer than the one that the caller has."""
        while self._queue.version <= have:
            await self._published.wait()
        return self._queue.version, self._weights

    async def _train(self) -> str:
        progress = self._progress
        self._keeper.start_what_is_due()
        await self._started.wait()
        self._lap_began = perf_counter()
        while not (reason := progress.reason_to_stop(self._stop)):
            self._journal.write_if_due()
            self._keeper.start_what_is_due()
            self._lap("logging")
            try:
                async with asyncio.timeout(
                    self._stop.seconds and self._stop.seconds - progress.seconds
                ):
                    taken = await self._queue.get()
            except TimeoutError:
                continue
            finally:
                self._lap("waiting")
            await self._learn(taken)
        await self._keeper.finish()
        return reason

    async def _learn(self, taken: list[fragments.Fragment]) -> None:
        progress, batch = self._progress, fragments.join(taken)
        self._learner.progress = fraction_done(self._stop, progress.env_steps, progress.seconds)
        lags = progress.version - batch.version[0]
        self._journal.add_lags(lags.mean(), int(lags.max()))
        update = asyncio.ensure_future(offload(self._update, batch))
        try:
            await asyncio.shield(update)
        finally:
            # If cancelled, wait for the optimiser step in hand, so that what is saved is whole.
            if not update.done():
                self._aborted.set()
            metrics, self._weights = await update
            for name, value in metrics.items():
                self._journal.tally.add(f"learner/{name}", value)
            episodes = [episode for fragment in taken for episode in fragment.episodes]
            steps = int(batch.valid.sum()) if "valid" in batch else batch.reward.size
            progress.add(steps, episodes, self._stop.window)
            progress.masked = "action_mask" in batch
            progress.updates = self._learner.updates
            self._queue.advance()
            self._published.set()
            self._published.clear()
            self._lap("update")

    def _update(self, batch: Batch) -> tuple[dict[str, float], Weights]:
        return self._learner.update(batch, self._aborted.is_set), self._copy_weights()

    def _copy_weights(self) -> Weights:
        return {name: x.to("cpu", copy=True) for name, x in self._model.state_dict().items()}

    def _lap(self, stage: str) -> None:
        began, self._lap_began = self._lap_began, perf_counter()
        self._journal.learner_seconds[stage] += self._lap_began - began
        self._progress.seconds += self._lap_began - began

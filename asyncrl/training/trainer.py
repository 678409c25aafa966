"""The part named `learner`. It takes rounds from a `Source`, trains, and publishes weights."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from asyncrl import seeds
from asyncrl.actors.publication import Outlet, Publication, Subscription
from asyncrl.compute import devices, threads
from asyncrl.data import DEFAULT_MODULE, Batch
from asyncrl.errors import ConfigError, Unavailable
from asyncrl.families import family_of
from asyncrl.families.source import run_seeded
from asyncrl.learners import LearnerGroup
from asyncrl.models import OffPolicyModel
from asyncrl.records import Round
from asyncrl.rpc import remote
from asyncrl.rpc.tasks import cancel, until_done
from asyncrl.rpc.worker import offload
from asyncrl.runs import checkpoints, digests
from asyncrl.runs.folder import saving
from asyncrl.tally import Tally
from asyncrl.training.assembly import make_learner
from asyncrl.training.attempt import Attempt
from asyncrl.training.callbacks import CallbackRunner
from asyncrl.training.checkpointer import Checkpointer, Peers
from asyncrl.training.metrics_logger import MetricsLogger
from asyncrl.training.publisher import Publisher, Version
from asyncrl.training.settings_guard import SettingsGuard
from asyncrl.training.watcher import MetricWatcher

_SECONDS_TO_END_A_BATCH = 1.0
_SECONDS_WITH_NO_COPY = 8.0
"""The wait for a batch that cannot be taken back, because the state was not copied before it."""
_LONG_BATCH_SECONDS = 3.0
"""After a batch as long as this, the state is copied before the next."""


def _check_round(taken: object) -> None:
    if not isinstance(taken, Round):
        raise TypeError(
            f"A Source's take must give an asyncrl.Round, not a {type(taken).__name__}."
        )
    each = [taken.batches] if isinstance(taken.batches, Batch) else taken.batches.values()
    if not all(isinstance(batch, Batch) for batch in each):
        raise TypeError(
            "A Round holds a Batch, or one for each policy. Write asyncrl.Batch(obs=...)."
        )


class Trainer(Outlet):
    """`_train` is the loop of a run. Updates and callbacks run on this part's worker thread."""

    def __init__(self, attempt: Attempt, peers: Peers) -> None:
        super().__init__()
        plan, folder, progress = attempt.plan, attempt.run, attempt.progress
        config, self._setup = plan.config, attempt.setup()
        torch.set_num_threads(plan.threads)
        self._device = torch.device(devices.deal(plan.device, 0))
        devices.select(self._device)
        # The same at each start, so that a constructor's random constants are.
        seeds.seed_globals(seeds.derive(config.seed, "learner", 0))
        saved = checkpoints.read(attempt.start) if isinstance(attempt.start, Path) else {}
        self._learner = make_learner(attempt, saved)
        if progress.env_steps:
            seeds.seed_globals(seeds.derive(config.seed, "learner", progress.env_steps))
        self._stop, self._progress = config.stop, progress
        self._watcher, self._waits = MetricWatcher(config, progress), plan.waits_for_evaluations
        self._callbacks = callbacks = CallbackRunner(attempt, self._learner, saved)
        self._settings = SettingsGuard(plan, self._learner)
        callbacks.run("on_start", self._watcher.metrics())
        self._settings.check_changes()
        self._spec = plan.spec
        self._source = family_of(plan.algorithm).make_source(
            self._setup,
            self._learner,
            saved or {"wrappers": attempt.first_wrappers()},
            callbacks.changes,
            peers.collector,
        )
        self._logger = MetricsLogger(folder, plan, progress)
        parts = peers, self._source, self._learner, progress, saved, callbacks
        self._checkpointer = Checkpointer(plan, folder, *parts, self._add_evaluation)
        self._publisher = Publisher(plan, progress.version, callbacks.changes)
        self._compiling, self._precision = plan.compiling, plan.precision
        self._aborted = threading.Event()
        self._folder, self._stopping = folder, False
        self._between_batches = asyncio.Event()
        self._between_batches.set()
        self._steps_before, self._batch_seconds = progress.env_steps, 0.0
        """The env steps before the batch or the hook in hand, and how long the last batch took."""
        self._lap_began = 0.0
        self._publish(self._prepare_version())

    async def main(self) -> None:
        threads.use_one_in_this_thread()
        self._update_in_hand = asyncio.ensure_future(asyncio.sleep(0, dict[str, float]()))
        training = until_done(self._train(), self._checkpointer.run(), self._run_source())
        work = asyncio.ensure_future(training)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._source.close)
            stack.enter_context(saving(self._folder))
            if isinstance(self._learner, LearnerGroup):
                stack.callback(self._learner.close)
            try:
                self._logger.write("finished", await asyncio.shield(work))
            except asyncio.CancelledError:
                await self._stop_early(work)
                raise
            except (Unavailable, ConfigError):  # Either may come right after a checkpoint.
                self._logger.write_last_rows()
                raise

    async def _stop_early(self, work: asyncio.Future[str]) -> None:
        """The batch in hand is finished or taken back, and no earlier one is lost."""
        self._stopping = True
        copied = self._checkpointer.has_copy_at(self._steps_before)
        with contextlib.suppress(TimeoutError):
            seconds = _SECONDS_TO_END_A_BATCH if copied else _SECONDS_WITH_NO_COPY
            await asyncio.wait_for(self._between_batches.wait(), seconds)
        whole = self._between_batches.is_set()
        self._aborted.set()
        await cancel(work)
        if not work.cancelled():
            # Another rank's death may be why the run stops. The batch is then taken back.
            with contextlib.suppress(Unavailable):
                work.result()
        if whole and not self._source._can_be_cut_short():
            with contextlib.suppress(TimeoutError):  # Its Loop may still be running on the worker.
                await asyncio.wait_for(offload(lambda: None), _SECONDS_WITH_NO_COPY)
        reached = dict(vars(self._progress))
        if not whole:
            self._checkpointer.rewind_progress()
        await self._save_last(self._checkpointer.save if whole else self._checkpointer.save_earlier)
        while not (self._update_in_hand.done() or self._learner.abandon_compiling()):
            await asyncio.wait([self._update_in_hand], timeout=0.1)
        abandoned = self._update_in_hand.cancel()
        if whole:
            await self._checkpointer.keep()
        elif not copied and (abandoned or not self._update_in_hand.exception()):
            await self._save_part_of_batch(reached)

    async def _save_part_of_batch(self, reached: dict[str, Any]) -> None:
        """Keep a batch that ran far longer than expected, as the only copy is an old one."""
        digest = digests.of(self._learner.get_weights())
        vars(self._progress).update(reached, updates=self._learner.updates, weights_digest=digest)
        await self._save_last(self._checkpointer.save)

    async def _save_last(self, save: Callable[[], Awaitable[None]]) -> None:
        """The metrics go first, and a resume drops any that no checkpoint covers.

        After the checkpoint is written, a save may wait for a dead part until this one is killed.
        """
        self._logger.write_last_rows()
        try:
            await save()
        finally:
            self._logger.write("interrupted")

    @remote
    async def collector(self, method: str, *args: object) -> object:
        """Actors reach the source's `Collector` through this, unless it is a replay server."""
        source: Any = self._source
        return await source._collector.collector(method, *args)

    async def _next_publication(self, wanted: Subscription) -> Publication:
        return await self._publisher.next(wanted)

    async def _run_source(self) -> None:
        await self._source.main()
        await asyncio.Event().wait()  # The run goes on if that returns.

    async def _train(self) -> str:
        progress, callbacks = self._progress, self._callbacks
        await self._checkpointer.start_what_is_due()
        self._log(callbacks.tally)
        await self._checkpointer.keep()
        await offload(devices.select, self._device)
        await self._source._wait_for_start()
        self._lap_began = perf_counter()
        while not (reason := callbacks.stopped_by or progress.reason_to_stop(self._stop)):
            self._logger.write_if_due()
            self._settings.check_ranges()
            await self._checkpointer.start_what_is_due(self._expects_long_batch())
            await self._checkpointer.let_evaluation_keep_up()
            self._lap("logging")
            try:
                async with asyncio.timeout(self._seconds_left()) as limit:
                    taken = await self._source.take()
                _check_round(taken)
                actors = taken.actor_seconds.values()
                self._discount("waiting", max((x["compiling"] for x in actors), default=0))
            except TimeoutError:
                if not limit.expired():
                    raise
                continue
            finally:
                self._lap("waiting")
            began = perf_counter()
            async with self._as_a_whole():
                await self._learn(taken)
            self._batch_seconds = perf_counter() - began
            await self._halt_if_stopping()
            await self._source.advance()
            await self._review()
        await self._finish()
        return reason

    async def _review(self) -> None:
        """Act on the batch that has just been trained on."""
        if self._waits and await self._checkpointer.evaluate_if_due():
            await self._call_alone("on_evaluation")
        await self._checkpointer.keep()
        try:
            self._watcher.check_names()
        except ConfigError:
            await self._checkpointer.save()
            raise

    async def _finish(self) -> None:
        if await self._checkpointer.finish():
            await self._call_alone("on_evaluation")
        await self._call_alone("on_end")
        await self._checkpointer.keep()
        if self._callbacks or self._waits:
            await self._checkpointer.save()  # Again, with what came of the last evaluation.
        self._watcher.check_names(ended=True)

    async def _call_alone(self, hook: str) -> None:
        """As with a batch, a checkpoint has all that a hook did or none of it."""
        if self._callbacks:
            async with self._as_a_whole():
                await self._call(hook)

    @contextlib.asynccontextmanager
    async def _as_a_whole(self) -> AsyncIterator[None]:
        await self._halt_if_stopping()
        self._steps_before = self._progress.env_steps
        self._between_batches.clear()
        yield
        self._settings.check_changes()
        self._between_batches.set()

    def _expects_long_batch(self) -> bool:
        start = self._compiling.from_update
        compiles = start is not None and self._progress.updates >= start
        return compiles or self._batch_seconds > _LONG_BATCH_SECONDS

    def _add_evaluation(self, figures: dict[str, float]) -> None:
        self._logger.add_evaluation(figures)
        self._watcher.add_evaluation(figures)

    async def _call(self, hook: str) -> None:
        metrics = self._watcher.metrics()
        if not (self._waits or hook == "on_end"):  # They would come at a time of their own.
            metrics = {name: x for name, x in metrics.items() if not name.startswith("eval/")}
        await offload(self._callbacks.run, hook, metrics)
        self._log(self._callbacks.tally)

    def _log(self, tally: Tally) -> None:
        self._logger.tally.merge(sums := tally.take())
        self._watcher.add(sums)

    async def _halt_if_stopping(self) -> None:
        if self._stopping:
            await asyncio.Future()  # `_stop_early` cancels this.

    async def _learn(self, taken: Round) -> None:
        progress, logger = self._progress, self._logger
        self._learner.progress = self._stop.fraction_done(progress.env_steps, progress.seconds)
        if taken.versions is not None:
            logger.add_lags(progress.version - taken.versions)
        logger.batch.merge(taken.metrics)
        logger.actor_seconds = taken.actor_seconds
        if (start := self._compiling.from_update) is not None and progress.updates >= start:
            self._compiling = self._compiling._replace(from_update=None)
            self._learner.accelerate(True, self._precision, self._setup.plan.branches)
        env_steps = progress.env_steps + taken.env_steps
        async with contextlib.aclosing(self._source.updates(taken)) as updates:
            async for batches in updates:
                self._tell_models(env_steps)
                await self._update(batches)
        self._tell_models(env_steps)
        logger.batch.merge(self._source._tally.take())
        self._count(taken)
        if self._callbacks:
            await self._call("on_batch")
        self._publish(await offload(self._prepare_version))
        self._lap("update")

    def _tell_models(self, env_steps: int) -> None:
        """Their schedules go by the env's steps, not by each policy's own."""
        for model in map(self._learner.modules.get, self._spec.trained):
            if isinstance(model, OffPolicyModel):
                model.env_steps.fill_(env_steps)

    async def _update(self, batches: Batch | dict[str, Batch]) -> None:
        learner = self._learner
        update = run_seeded(self._setup, learner, learner.update, batches, self._aborted.is_set)
        self._update_in_hand = asyncio.ensure_future(update)
        for name, value in (await asyncio.shield(self._update_in_hand)).items():
            self._logger.batch.add(f"learner/{name}", value)
        self._logger.compiled, seconds = learner.compile_status()
        self._logger.cuda_graphs = learner.replays_cuda_graphs()
        self._discount("update", seconds)

    def _prepare_version(self) -> Version:
        version = self._publisher.prepare(self._progress.version, self._learner)
        digests.append(self._folder, self._progress.updates, version.digest)
        return version

    def _publish(self, version: Version) -> None:
        self._publisher.publish(version)
        self._progress.weights_digest, self._callbacks.version = version.digest, version.number + 1

    def _seconds_left(self) -> float | None:
        if not (self._stop.seconds and self._source._can_be_cut_short()):
            return None
        if self._compiling.acting and not self._logger.actor_seconds:
            return None  # The first batch waits for the actors' compiler, which does not count.
        return self._stop.seconds - self._progress.seconds

    def _discount(self, stage: str, compile_seconds: float) -> None:
        """Time spent compiling does not count. Take what is new of that total off the stage."""
        new = max(compile_seconds - self._logger.compile_seconds[stage], 0)
        self._logger.compile_seconds[stage] += new
        self._lap_began = min(self._lap_began + new, perf_counter())

    def _count(self, taken: Round) -> None:
        progress, batches = self._progress, taken.batches
        progress.add(taken.env_steps, list(taken.episodes), self._stop.window)
        by_policy = {DEFAULT_MODULE: batches} if isinstance(batches, Batch) else batches
        progress.note_masks([key for key, x in by_policy.items() if "action_mask" in x])
        progress.updates = self._learner.updates
        self._log(self._logger.batch)

    def _lap(self, stage: str) -> None:
        """Count the time since the last call as spent on that stage."""
        began, self._lap_began = self._lap_began, perf_counter()
        self._logger.add_lap(stage, began, self._lap_began)
        self._progress.seconds += self._lap_began - began

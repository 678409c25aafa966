"""Checkpoints and periodic evaluation, which go on beside the learner's updates.

States are copied on the Learner's thread and written on another, so actors get tickets meanwhile.
"""

import asyncio
import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from asyncrl.actors.runner import SavedStates
from asyncrl.config.plan import Plan
from asyncrl.errors import Unavailable
from asyncrl.families.source import Source
from asyncrl.learners import Learner, LearnerGroup
from asyncrl.policy.evaluation import subject_of
from asyncrl.policy.weights import weights_of
from asyncrl.rpc import Handle
from asyncrl.rpc.tasks import persistently, together
from asyncrl.rpc.worker import Worker, offload
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints, snapshot
from asyncrl.training.callbacks import CallbackRunner
from asyncrl.training.opponents import list_copies, list_opponents
from asyncrl.training.progress import Progress, reaches

_LAST_SECONDS = 30.0
"""The wait for a part's state while the run stops, when a dead part is no longer replaced."""
_DISTANT_SECONDS = 5.0
"""The wait for actors on other machines, which may be queued or gone."""
_SECONDS_PER_FALLBACK = 1.0
_FALLBACK_SHARE = 0.01
"""At most this share of a run's time goes to copying its state before short batches."""


class Peers(NamedTuple):
    """The other parts that the learner calls."""

    services: dict[str, Handle]
    """The services that have state to save, by their names in the config."""
    actors: list[Handle]
    """The actors, if their Loops or their envs' wrappers have state to save."""
    evaluator: Handle | None
    collector: Handle | None
    """The replay server, if there is one."""


class Checkpointer:
    """An evaluation that falls due while another runs waits for the first batch after that one.

    A repeatable run evaluates the weights of the moment in any case.
    """

    def __init__(
        self,
        plan: Plan,
        folder: Path,
        peers: Peers,
        source: Source,
        learner: Learner | LearnerGroup,
        progress: Progress,
        saved: Checkpoint,
        callbacks: CallbackRunner,
        on_evaluation: Callable[[dict[str, float]], None],
    ) -> None:
        self._callbacks, self._on_evaluation = callbacks, on_evaluation
        self._states = {key: saved.get(key, {}) for key in ("services", "loops", "wrappers")}
        self._repeatable, self._has_actors = not plan.unrepeatable, plan.has_actors
        self._evaluation_began = asyncio.Event()
        self._distant = plan.actors_apart or plan.nodes > 1
        self._source = source
        self._fallback: Checkpoint = {}
        """The latest snapshot, for when a batch is cut short."""
        self._fallback_due = 0.0
        self._config, self._peers, self._learner = plan.config, peers, learner
        self._progress, self._spec = progress, plan.spec
        self._constant = {"config": plan.values, "spaces": plan.spec.model.spaces.to_plain()}
        if plan.spec.source.agents:
            models = plan.spec.models
            self._constant["policies"] = {
                k: model_spec.spaces.to_plain() for k, model_spec in models.items()
            }
        self._folder, self._checkpoints = folder, Checkpoints(folder)
        self._disk = Worker(threaded=plan.config.launcher != "inline")
        """It writes one file at a time, and finishes one even if its caller is cancelled."""
        self._copying: asyncio.Future[Checkpoint] | None = None
        self._to_save: asyncio.Queue[Checkpoint] = asyncio.Queue()
        self._to_evaluate: asyncio.Queue[Checkpoint] = asyncio.Queue()
        self._saving = self._evaluating = False
        self._saved_at, self._evaluated_at = progress.seconds, progress.env_steps

    async def run(self) -> None:
        await together(self._keep_saving(), self._keep_evaluating())

    async def start_what_is_due(self, long_batch: bool = False) -> None:
        """Call it between updates. A stop cannot wait for a long batch, so it needs a copy."""
        progress = self._progress
        due = progress.seconds - self._saved_at >= self._config.checkpoint.seconds
        if (due or not progress.env_steps) and not self._saving:
            self._saving, self._saved_at = True, progress.seconds
            self._to_save.put_nowait(await self._snapshot())
        if self._evaluation_is_due() and (self._repeatable or not self._evaluating):
            await self._start_evaluation()
        stale = not self.has_copy_at(progress.env_steps)
        if stale and (long_batch or perf_counter() >= self._fallback_due):
            await self._snapshot()

    def has_copy_at(self, env_steps: int) -> bool:
        """Whether `save_earlier` would go back to that step."""
        return bool(self._fallback) and self._fallback["progress"]["env_steps"] == env_steps

    async def let_evaluation_keep_up(self) -> None:
        while self._to_evaluate.qsize() > 1:
            self._evaluation_began.clear()
            await self._evaluation_began.wait()

    async def evaluate_if_due(self) -> bool:
        """If an evaluation is due, start it and wait for its result."""
        if due := self._evaluation_is_due():
            await self._start_evaluation()
            await self._to_evaluate.join()
        return due

    async def keep(self) -> None:
        """Save what callbacks have asked for, and the best so far by a metric of training."""
        names = self._callbacks.to_save
        progress, config = self._progress, self._config.checkpoint
        if not config.metric.startswith("eval/"):
            score = progress.value_of(config.metric, self._config.stop.window)
            if score != progress.best_score and reaches(score, progress.best_score, config.mode):
                progress.best_score = score
                names.append("best")
        if names:
            checkpoint = await self._mark_and_complete(await self._snapshot())
            self._callbacks.to_save = []  # Only now, since a stop may have cancelled the copy.
            await self._disk.run(self._checkpoints.save_as, checkpoint, *dict.fromkeys(names))

    async def finish(self) -> bool:
        """Save, and evaluate the final weights. False if they need no evaluation."""
        await self._to_save.join()
        await self.save()
        await self._to_evaluate.join()
        if due := bool(self._peers.evaluator) and self._evaluated_at != self._progress.env_steps:
            await self._start_evaluation()
            await self._to_evaluate.join()
        return due

    async def save(self) -> None:
        await self._save(await self._snapshot(last=True), last=True)

    def rewind_progress(self) -> None:
        """Set the run's counts back to those that `save_earlier` saves."""
        earlier = self._fallback["progress"] | {"best_score": self._progress.best_score}
        vars(self._progress).update(vars(Progress(**earlier)))

    async def save_earlier(self) -> None:
        """Save the state from before the batch in hand, so that none counts as partly trained."""
        await self._save(self._fallback, last=True)

    def _evaluation_is_due(self) -> bool:
        every = self._config.eval.every
        return bool(every and self._progress.env_steps // every > self._evaluated_at // every)

    async def _start_evaluation(self) -> None:
        self._evaluating, self._evaluated_at = True, self._progress.env_steps
        self._to_evaluate.put_nowait(await self._snapshot())

    async def _snapshot(self, last: bool = False) -> Checkpoint:
        """It is taken on this thread if no actor needs it: at the end, or if there are none."""
        if self._copying:  # Its caller may have been cancelled.
            await asyncio.wait([self._copying])
        began, self._fallback, self._copying = perf_counter(), {}, None
        own = snapshot({"progress": vars(self._progress)} | self._source._snapshot())
        if last or not self._has_actors:
            self._fallback = self._copy() | own
        else:
            self._copying = asyncio.ensure_future(offload(self._copy))
            self._fallback = await asyncio.shield(self._copying) | own
        pause = (perf_counter() - began) / _FALLBACK_SHARE
        self._fallback_due, self._copying = began + max(pause, _SECONDS_PER_FALLBACK), None
        return self._fallback

    def _copy(self) -> Checkpoint:
        state = {"learner": self._learner.state_dict()}
        if self._callbacks:
            state["callbacks"] = self._callbacks.state_dict()
        copy: Checkpoint = self._constant | snapshot(state)
        if added := list_opponents(self._spec, self._learner.modules, weights_of(copy)):
            spaces = self._constant["policies"]
            policies = spaces | {name: spaces[like] for name, (like, _) in added.items()}
            copy |= {"opponents": added, "policies": policies}
        elif len(modules := self._learner.modules) > len(self._spec.models):
            copy["copies"] = list_copies(self._spec, modules)
        return copy

    async def _complete(self, checkpoint: Checkpoint, seconds: float | None = None) -> Checkpoint:
        """A part that is dead, or silent for `seconds`, keeps the state that it last gave."""
        for name, service in self._peers.services.items():
            try:
                state = await asyncio.wait_for(service.state_dict(), seconds or self._spec.timeout)
            except (Unavailable, TimeoutError):
                warnings.warn(
                    f"services.{name} did not give its state, so a checkpoint has the last that it "
                    "gave, if any.",
                    stacklevel=1,
                )
            else:
                self._states["services"][name] = state
        self._states |= await self._source._fetch_states()
        if replies := [actor.saved_states.start() for actor in self._peers.actors]:
            for reply in replies:
                reply.add_done_callback(self._keep_states)  # A late one serves the next checkpoint.
            done, _ = await asyncio.wait(
                replies, timeout=_DISTANT_SECONDS if self._distant else seconds
            )
            for reply in done:
                with contextlib.suppress(Unavailable):  # Its supervisor reports the death.
                    reply.result()
        return {key: dict(sorted(x.items())) for key, x in self._states.items()} | checkpoint

    async def _mark_and_complete(self, checkpoint: Checkpoint) -> Checkpoint:
        """Complete a checkpoint that is saved between the periodic ones."""
        await self._source._save_files(checkpoint["progress"]["env_steps"], periodic=False)
        return await self._complete(checkpoint)

    def _keep_states(self, reply: asyncio.Future[SavedStates]) -> None:
        if not (reply.cancelled() or reply.exception()):
            for key, states in reply.result()._asdict().items():
                self._states[key] |= states

    async def _save(self, checkpoint: Checkpoint, last: bool = False) -> None:
        checkpoint = await self._complete(checkpoint, _LAST_SECONDS if last else None)
        await self._disk.run(self._checkpoints.save, checkpoint, self._config.checkpoint.keep)
        await self._source._save_files(checkpoint["progress"]["env_steps"], periodic=True)

    async def _keep_saving(self) -> None:
        while True:
            await self._save(await self._to_save.get())
            self._saving = False
            self._to_save.task_done()

    async def _keep_evaluating(self) -> None:
        while True:
            checkpoint = await self._to_evaluate.get()
            self._evaluation_began.set()
            steps = checkpoint["progress"]["env_steps"]
            checkpoint = await self._mark_and_complete(checkpoint)
            video = (
                f"{self._folder}/videos/step-{steps:09d}.mp4" if self._config.eval.video else None
            )
            assert self._peers.evaluator
            evaluate = self._peers.evaluator.evaluate
            result = await persistently(
                evaluate, await self._disk.run(subject_of, checkpoint), video
            )
            figures = {k: x for k, x in result.items() if k.startswith(("return_", "length_"))}
            figures = result["metrics"] | figures | {"env_steps": steps}
            figures = {f"eval/{name}": value for name, value in figures.items()}
            self._on_evaluation(figures)
            score, mode = figures.get(self._config.checkpoint.metric), self._config.checkpoint.mode
            if reaches(score, self._progress.best_score, mode):
                self._progress.best_score = checkpoint["progress"]["best_score"] = score
                await self._disk.run(self._checkpoints.save_best, checkpoint)
            self._evaluating = False
            self._to_evaluate.task_done()

"""The family of `OffPolicyLearner`. New steps go into replay, and pay for samples of it."""

import asyncio
import math
from collections.abc import AsyncGenerator
from typing import Any

from asyncrl.config.schema import Config
from asyncrl.data import DEFAULT_MODULE, Batch
from asyncrl.envs.changes import ChangeLog
from asyncrl.errors import ConfigError
from asyncrl.families import collector
from asyncrl.families.family import Family
from asyncrl.families.replay_store import ReplayStore
from asyncrl.families.shards import ShardCollector, ShardedRound
from asyncrl.families.source import LoopSource, Setup, run_seeded
from asyncrl.families.tensor_collector import TensorCollector
from asyncrl.learners import Learner
from asyncrl.learners.distributed.group import Shards
from asyncrl.learners.learner import as_given, has_bonus
from asyncrl.records import Round
from asyncrl.replay import Sequences
from asyncrl.replay.fragments import Fragment, FragmentFormat
from asyncrl.rpc.remote import has_state
from asyncrl.runs.checkpoints import Checkpoint

_MOST_UNTAKEN = 0.25
"""With no ratio, actors wait only while the learner has yet to take this share of replay."""


class ReplayCollector(collector.Collector, ReplayStore):
    """A collector that keeps the actors' fragments in replay. It can be the replay server."""

    def __init__(self, setup: Setup, fragments: FragmentFormat) -> None:
        collector.Collector.__init__(self, setup, fragments)
        ReplayStore.__init__(self, setup)
        plan = setup.plan
        self._needs_next_obs = has_bonus(plan.algorithm) and plan.config.algo.normalize_reward

    async def _keep(self, fragments: list[Fragment]) -> None:
        async with self._sampling:
            await self._insert(self._format.blocks(fragments))

    async def _join(self, fragments: list[Fragment]) -> Round:
        async with self._sampling:  # A slow disk may have held up the insertion of these fragments.
            return await super()._join(fragments)

    def _show(self, fragments: list[Fragment], taken: Round) -> None:
        for batch in () if self._needs_next_obs else taken.batches.values():
            del batch["next_obs"]  # The learner reads a round only for its counts and statistics.


class TensorReplayCollector(TensorCollector, ReplayStore):
    """The same for an env of tensors, whose steps stay on the device."""

    def __init__(
        self, setup: Setup, learner: Learner, saved: Checkpoint, changes: ChangeLog
    ) -> None:
        TensorCollector.__init__(self, setup, learner, saved, changes)
        ReplayStore.__init__(self, setup)
        self._fragments: list[tuple[str, Batch]] = []

    async def take(self) -> Round:
        taken = await super().take()
        fragments, self._fragments = self._fragments, []
        await self._insert(fragments)  # On the event loop, which is where replay is saved.
        return taken

    def _keep(self, fragment: Batch) -> None:
        self._fragments.append((DEFAULT_MODULE, fragment))


class ReplaySource(LoopSource):
    """Each round is followed by the samples that it pays for, at `algo.updates_per_step`.

    With no such ratio, a round is whatever has come, and is followed by `algo.train_every` updates.
    One generator makes all the calls that change or sample replay. So their order does not depend
    on the learner's speed, though it runs ahead of the learner so that no update waits for it.
    """

    def __init__(self) -> None:
        self._replay = self._setup.plan.config.replay
        self._stream = self._rounds_and_samples()
        self._fetched: asyncio.Queue[object] = asyncio.Queue(1)
        self._priorities: asyncio.Queue[dict[str, object]] = asyncio.Queue()
        self._unlogged, self._has_let_go = 0, False
        self._runs_ahead = not self._setup.plan.steps_in_learner

    async def main(self) -> None:
        while self._runs_ahead:
            await self._fetched.put(await anext(self._stream))

    async def take(self) -> Round:
        taken, self._samples_due = await self._next()
        return taken

    async def updates(self, round: Round) -> AsyncGenerator[Batch | dict[str, Batch], None]:
        learner, before = self.learner, self.learner.updates
        await run_seeded(self._setup, learner, self._observe, round)
        for _ in range(self._samples_due):
            batches = await self._next()
            if isinstance(batches, Shards):
                yield batches
            else:
                yield as_given({policy: Batch(batch) for policy, batch in batches.items()})
            if self._replay.prioritized:
                if not (priorities := learner.take_priorities()) and batches:
                    raise RuntimeError(
                        "replay.prioritized needs priorities, but the loss called neither "
                        "self.regress nor self.prioritize on a batch with ids."
                    )
                self._priorities.put_nowait(priorities)
        self._unlogged += learner.updates - before
        if round.env_steps:
            self._tally.merge({"updates_per_step": [self._unlogged, round.env_steps]})
            self._unlogged = 0
        if self._samples_due and not (self._setup.plan.is_paced or self._has_let_go):
            # Only now, or the actors would race ahead while the first update was compiled.
            plan, self._has_let_go = self._setup.plan, True
            steps = plan.capacity * _MOST_UNTAKEN
            await self._collector.let_go(int(steps / (plan.spec.rollout * plan.width)), plan.loops)

    def _observe(self, round: Round) -> None:
        if round.batches:
            self.learner.observe(round.batches)
        if isinstance(round, ShardedRound):
            self.learner._observe_some(round.few_obs)

    async def _next(self) -> Any:
        return await (self._fetched.get() if self._runs_ahead else anext(self._stream))

    async def _rounds_and_samples(self) -> AsyncGenerator[object, None]:
        """Gives a round with the number of its samples, then those samples, and so on."""
        algo, replay, stop = self.algo, self._replay, self._setup.plan.config.stop
        paying = min(await self._collector.restored() - algo.learning_starts, 0)
        env_steps, done, unanswered = self._setup.env_steps, 0, 0
        while True:
            taken = await self._take_from_collector()
            progress = stop.fraction_done(env_steps, 0) if stop.steps else self.learner.progress
            beta = replay.beta + (1 - replay.beta) * progress
            env_steps, paying = env_steps + taken.env_steps, paying + taken.env_steps
            if algo.updates_per_step is None:
                due = algo.train_every if paying > 0 else 0
            else:  # From the totals, so that fractions of an update add up exactly.
                due = math.floor(max(paying, 0) * algo.updates_per_step + 1e-9) - done
            done += due
            counts = [min(replay.prefetch, due - x) for x in range(0, due, replay.prefetch)]
            yield taken, len(counts)
            for count in counts:
                # Priorities are updated two samples late, so that sampling waits for no update.
                if (unanswered := unanswered + replay.prioritized) > 2:
                    await self._collector.update_priorities(await self._priorities.get())
                    unanswered -= 1
                yield await self._collector.sample(count, algo.batch_size, beta)

    async def _fetch_states(self) -> Checkpoint:
        if (sampler := self._replay.sampler) and has_state(sampler.cls):
            return {"samplers": await self._collector.sampler_states()}
        return {}

    async def _save_files(self, env_steps: int, periodic: bool) -> None:
        if self._replay.save:
            await (self._collector.save if periodic else self._collector.mark)(env_steps)


class OffPolicyFamily(Family):
    """Loops fill a replay buffer, and the Learner trains on samples of it."""

    Source, Collector, TensorCollector = ReplaySource, ReplayCollector, TensorReplayCollector
    off_policy, round_key = True, "train_every"

    def check(self, algorithm: str, config: Config) -> None:
        super().check(algorithm, config)
        if config.replay.shards > 1 and self.Collector is not ReplayCollector:
            raise ConfigError(f"{algorithm}.Family has its own Collector. Set replay.shards=1.")

    def make_collector(self, setup: Setup) -> collector.Collector:
        if setup.plan.config.replay.shards == 1:
            return super().make_collector(setup)
        return ShardCollector(setup, self.runner(setup.plan.spec.source).format)

    def objection_to_tensors(self, config: Config) -> str | None:
        if config.replay.server or config.replay.shards > 1:
            return "replay.server" if config.replay.server else "replay.shards"
        if config.algo.updates_per_step is None:
            return "algo.updates_per_step=null"
        if (sampler := config.replay.sampler) and sampler.cls is not Sequences:
            return f"the sampler {sampler.cls.__name__}, which works on arrays"
        return super().objection_to_tensors(config)

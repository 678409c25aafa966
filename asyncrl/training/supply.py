"""What the learner trains on for each round of steps: the round itself, or samples of replay."""

import asyncio
import math
from collections.abc import AsyncGenerator
from typing import Any, NoReturn

from asyncrl.data import Batch
from asyncrl.learners.learner import as_given
from asyncrl.rpc.worker import offload
from asyncrl.tally import Tally
from asyncrl.training.plan import Plan


class Supply:
    """Used as follows, while `run` runs.

    taken = await supply.take()
    async for batches in supply.updates(taken["batches"]):
        learner.update(batches)
    """

    def __init__(self, plan: Plan, intake: Any, learner: Any, tally: Tally, env_steps: int):
        self._env_steps = env_steps
        self._plan, self._intake, self._learner, self._tally = plan, intake, learner, tally

    async def run(self) -> None:
        await asyncio.Event().wait()

    async def take(self) -> dict[str, Any]:
        return await self._intake.take()

    async def updates(self, fresh: dict[str, Batch]) -> AsyncGenerator[dict[str, Batch], None]:
        yield fresh


class ReplaySupply(Supply):
    """It fetches ahead, so that a replay server works while the learner does."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._fetched: asyncio.Queue[Any] = asyncio.Queue(1)
        self._round: dict[str, Any] = {}

    async def run(self) -> NoReturn:
        algo, replay = self._plan.config.algo, self._plan.config.replay
        paying = await self._intake.restored()
        paying, done = min(paying - algo.learning_starts, 0), 0
        while True:
            taken = await self._intake.take()
            paying += taken["env_steps"]
            # From the totals, so that fractions of an update add up exactly.
            due = math.floor(max(paying, 0) * algo.updates_per_step + 1e-9) - done
            done += due
            await self._fetched.put(taken | {"updates": due})
            for start in range(0, due, replay.prefetch):
                beta = replay.beta + (1 - replay.beta) * self._learner.progress
                count = min(replay.prefetch, due - start)
                await self._fetched.put(await self._intake.sample(count, algo.batch_size, beta))

    async def take(self) -> dict[str, Any]:
        self._round = await self._fetched.get()
        return self._round

    async def updates(self, fresh: dict[str, Batch]) -> AsyncGenerator[dict[str, Batch], None]:
        replay, before = self._plan.config.replay, self._learner.updates
        await offload(self._learner.observe, as_given(fresh))
        self._env_steps += self._round["env_steps"]
        for policy in self._plan.scene.trained:  # Its schedules go by the env's steps, not its own.
            self._learner.modules[policy].env_steps.fill_(self._env_steps)
        for _ in range(0, self._round["updates"], replay.prefetch):
            batches = {key: Batch(batch) for key, batch in (await self._fetched.get()).items()}
            yield batches
            if replay.prioritized and batches:
                if not (errors := self._learner.take_priorities()):
                    raise RuntimeError(
                        "replay.prioritized needs errors, but the loss never called self.regress."
                    )
                await self._intake.update_priorities(errors)
        if steps := self._round["env_steps"]:
            self._tally.merge({"updates_per_step": [self._learner.updates - before, steps]})

"""Where a Learner's batches come from. The run's `Trainer` drives one source, whatever its kind."""

from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from asyncrl import seeds
from asyncrl.config.plan import Plan
from asyncrl.data import Batch
from asyncrl.learners.learner import as_given
from asyncrl.records import Round
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.worker import offload
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.spaces import Spaces
from asyncrl.tally import Tally

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    """A run as it starts or resumes. The parts of a family are built from this."""

    plan: Plan
    run_dir: Path
    seed: int
    env_steps: int
    version: int
    checkpoint: Path | None


class Source:
    """Override `take`. The attributes are set by the time that your `__init__` runs.

    It lives in the learner's process, where the run does this until it stops:

        round = await source.take()
        async for batch in source.updates(round):
            learner.update(batch)
        ...  # Callbacks run, and the new weights are published.
        await source.advance()

    With `state_dict` and `load_state_dict`, a source is saved in checkpoints.
    """

    learner: Any
    """The run's `Learner`, or its `LearnerGroup`."""
    algo: Any
    """The algorithm's settings."""
    spaces: Spaces
    """The env's `observation` and `action` spaces."""
    make_env: Callable[[], Any]
    """Makes a new one of the run's envs, with its wrappers."""
    np_random: np.random.Generator
    """Seeded, so that the run repeats."""
    services: Mapping[str, Any]
    """The handles of the run's Remotes, whose calls are awaited."""
    run_dir: Path

    _setup: Setup
    _tally: Tally

    async def take(self) -> Round:
        """The next round. Its arrays may be numpy's or tensors."""
        raise NotImplementedError(f"{type(self).__name__} must define `async def take(self)`.")

    async def updates(self, round: Round) -> AsyncGenerator[Batch | dict[str, Batch], None]:
        """What to give each call of `learner.update`. By default the round is trained on once."""
        yield round.batches

    async def advance(self) -> None:
        """Called once the weights that came of the round have been published."""

    async def main(self) -> None:
        """Work of the source's own, which runs beside the training and is cancelled at its end."""

    async def close(self) -> None:
        """Called at the end of the run, even if that has failed."""

    def log(self, name: str, value: float) -> None:
        """Report a metric. Its mean goes to `source/NAME`."""
        self._tally.add(f"source/{name}", value)

    async def _wait_for_start(self) -> None:
        """The run's clock starts when this returns."""

    def _can_be_cut_short(self) -> bool:
        """Whether `stop.seconds` may cancel a `take`."""
        return True

    def _snapshot(self) -> Checkpoint:
        """The entries of a checkpoint that must be taken between two rounds."""
        source: Any = self
        return {"source": source.state_dict()} if has_state(type(self)) else {}

    async def _fetch_states(self) -> Checkpoint:
        """The entries of a checkpoint that another part may have to be asked for."""
        return {}

    async def _save_files(self, env_steps: int, periodic: bool) -> None:
        """Write what belongs with the checkpoint of that step and is too large to be in it."""


class LoopSource(Source):
    """Its rounds are what the run's Loops have collected, as `[time, batch]`.

    Override `updates` to train on something else than each round once.
    """

    _collector: Any
    """A `Collector` or its handle, or a `TensorCollector`."""

    async def take(self) -> Round:
        taken = await self._collector.take()
        # A replay server's batches come as dicts. Copying any other would make what it defers.
        batches = {k: x if isinstance(x, Batch) else Batch(x) for k, x in taken.batches.items()}
        taken.batches = as_given(batches)
        return taken

    async def advance(self) -> None:
        await self._collector.advance()

    async def close(self) -> None:
        if self._setup.plan.steps_in_learner:
            await self._collector.close()

    async def _wait_for_start(self) -> None:
        await self._collector.wait_for_start()

    def _can_be_cut_short(self) -> bool:
        """A Loop in this process acts with the learner's model, which must not be saved then."""
        return not self._setup.plan.steps_in_learner

    def _snapshot(self) -> Checkpoint:
        own = self._collector.snapshot() if self._setup.plan.steps_in_learner else {}
        return super()._snapshot() | own


async def run_seeded(setup: Setup, learner: Any, work: Callable[..., T], *args: object) -> T:
    """Run a method of the Learner on its thread, with a seed that goes by its count of updates.

    Inline, the other parts share torch's generator and its threads, so both are set each time.
    """
    plan = setup.plan

    def run() -> T:
        seeds.seed_torch(seeds.derive(plan.config.seed, "update", learner.updates), learner.device)
        if (theirs := torch.get_num_threads()) == plan.threads:
            return work(*args)
        torch.set_num_threads(plan.threads)
        try:
            return work(*args)
        finally:
            torch.set_num_threads(theirs)

    return await offload(run)

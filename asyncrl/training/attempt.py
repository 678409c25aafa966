"""One attempt at a run. A restart from a checkpoint is a new one, with new addresses."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from asyncrl.config.plan import Plan
from asyncrl.errors import PartFailed
from asyncrl.families.source import Setup
from asyncrl.launch.network import Network
from asyncrl.policy.weights import Origin
from asyncrl.runs import checkpoints
from asyncrl.runs.faults import Faults
from asyncrl.runs.folder import LIVE
from asyncrl.training.progress import Progress


class Restart(PartFailed):
    """A part has died that the run cannot replace, so it goes back to its last checkpoint."""


@dataclass
class Attempt:
    plan: Plan
    run: Path
    progress: Progress
    start: Path | dict[str, Origin]
    """The checkpoint that it goes on from, or where a new run's policies get their weights."""
    faults: Faults
    seed: int
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def setup(self) -> Setup:
        """What the parts of the algorithm's family are built from."""
        checkpoint = self.start if isinstance(self.start, Path) else None
        progress = self.progress
        return Setup(
            self.plan, self.run, self.seed, progress.env_steps, progress.version, checkpoint
        )

    def first_wrappers(self) -> dict[int, Any]:
        """The state of the env wrappers that the weights of `init_from` were trained with."""
        if isinstance(self.start, Path) or not (self.start and self.plan.spec.source.stateful):
            return {}
        saved = checkpoints.read(next(iter(self.start.values())).path)["wrappers"]
        return {env: state | {"changed": 0} for env, state in saved.items()}

    @property
    def folder(self) -> Path:
        return self.run / LIVE / self.name

    @property
    def network(self) -> Network | None:
        """It is None if all the parts are on one machine, where nothing listens beyond it."""
        config = self.plan.config
        if not (config.network.listen or self.plan.nodes > 1 or self.plan.actors_apart):
            return None
        settings = config.network.interface, config.faults.timeout, config.transport
        return Network(self.folder, True, *settings)


@contextlib.contextmanager
def going_live(run: Path) -> Iterator[None]:
    shutil.rmtree(run / LIVE, ignore_errors=True)
    (run / LIVE).mkdir(0o700, exist_ok=True)
    try:
        yield
    finally:
        shutil.rmtree(run / LIVE, ignore_errors=True)

"""One attempt at a run, as every machine that takes part in it sees it.

The learner's machine publishes it in the run folder's `.live`, which only the owner can enter.
After a restart from a checkpoint there is a new stage, with a new key and new addresses.
"""

import contextlib
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle

from asyncrl.errors import PartFailed
from asyncrl.launch.network import Network
from asyncrl.rpc.curve import make_key
from asyncrl.runs.faults import Faults
from asyncrl.runs.files import replacing
from asyncrl.training.plan import Plan
from asyncrl.training.progress import Progress
from asyncrl.training.weights import Origin

LIVE = ".live"


class Restart(PartFailed):
    """A part has died that the run cannot replace, so it goes back to its last checkpoint."""


@dataclass
class Stage:
    plan: Plan
    run: Path
    progress: Progress
    start: Path | dict[str, Origin]
    """The checkpoint that it goes on from, or where a new run's policies get their weights."""
    faults: Faults
    seed: int
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    _pulsed = 0.0

    @property
    def folder(self) -> Path:
        return self.run / LIVE / self.name

    @property
    def network(self) -> Network | None:
        """None if all its parts are on one machine, where nothing listens beyond it."""
        config = self.plan.config
        if not (config.network.listen or self.plan.nodes > 1 or self.plan.actors_apart):
            return None
        settings = config.network.interface, config.faults.timeout, config.transport
        return Network(self.folder, True, *settings)

    def publish(self) -> None:
        self.folder.mkdir(0o700)
        if self.network:
            make_key(self.folder)
            with replacing(self.folder / "stage", durable=False) as file:
                file.write(cloudpickle.dumps((list(sys.path), cloudpickle.dumps(self))))

    def pulse(self) -> None:
        """Show the other machines that this stage goes on, and raise what has failed on them."""
        if self.network and time.monotonic() > self._pulsed + 0.5 and self.is_on():
            self._pulsed = time.monotonic()
            with replacing(self.run / LIVE / "pulse", durable=False) as file:
                file.write(f"{self.name} {self._pulsed}".encode())
            if (self.folder / "failure").exists():
                error = cloudpickle.loads((self.folder / "failure").read_bytes())
                (self.folder / "failure").unlink()
                raise error

    def report(self, error: PartFailed) -> None:
        with contextlib.suppress(OSError), replacing(self.folder / "failure") as file:
            file.write(cloudpickle.dumps(error))

    def is_on(self) -> bool:
        return self.folder.exists() and not (self.folder / "over").exists()

    def end(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / "over").touch()


def read_pulse(run: Path) -> str | None:
    """The current stage's name, and a number that keeps changing while it lives."""
    try:
        return (run / LIVE / "pulse").read_text()
    except OSError:
        return None


def read_stage(run: Path, pulse: str) -> Stage | None:
    try:
        path, stage = cloudpickle.loads((run / LIVE / pulse.split()[0] / "stage").read_bytes())
    except OSError:
        return None
    sys.path[:0] = [entry for entry in path if entry not in sys.path]
    return cloudpickle.loads(stage)


@contextlib.contextmanager
def going_live(run: Path) -> Iterator[None]:
    shutil.rmtree(run / LIVE, ignore_errors=True)
    (run / LIVE).mkdir(0o700, exist_ok=True)
    try:
        yield
    finally:
        shutil.rmtree(run / LIVE, ignore_errors=True)

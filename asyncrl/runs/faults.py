"""Logs each failure of an env or a process that a run recovers from, and enforces the limit that
`faults.restarts` sets. Whoever is about to restart something calls `Faults.spend` first."""

import os
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from asyncrl.errors import PartFailed
from asyncrl.rpc.directory import short_name
from asyncrl.runs.checkpoints import Checkpoints
from asyncrl.runs.files import FORMAT, write_json


def count_faults(run: Path) -> int:
    return len(list((run / "logs" / "faults").glob("*.json")))


@dataclass
class Faults:
    """A budget that all of a run's processes share. Each fault is a file, so none is lost."""

    run: Path
    budget: int
    scope: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    """Faults share a budget if they have the same part, scope and latest checkpoint."""

    def spend(self, part: str, message: str, remedy: str) -> None:
        """Log a fault that the caller will now repair, or else raise `PartFailed`."""
        if not self.budget:
            raise PartFailed(message)
        folder, step = self.run / "logs" / "faults", max(Checkpoints(self.run).by_step(), default=0)
        kind = f"{short_name(part)}-{self.scope}-{step}.json"
        if len(earlier := sorted(folder.glob(f"*-{kind}"))) >= self.budget:
            first = msgspec.json.decode(earlier[0].read_bytes())["message"]
            raise PartFailed(
                f"faults.restarts={self.budget} is spent, with no newer checkpoint to refill it. "
                f"The last fault was in {part}: {_gist(message)}\nThe first was:\n{first}"
            )
        folder.mkdir(parents=True, exist_ok=True)
        fault = {"format": FORMAT, "time": time.time(), "part": part, "checkpoint": step}
        path = folder / f"{time.time_ns()}-{os.getpid()}-{kind}"
        write_json(path, fault | {"remedy": remedy, "message": message})
        count = f"{len(earlier) + 1} of {self.budget}"
        print(f"Fault {count}, in {part}: {_gist(message)} {remedy}", flush=True)


def _gist(message: str) -> str:
    """Shorten a message to its traceback's exception, or else to its first line."""
    lines = message.splitlines()
    frames = [i for i, line in enumerate(lines) if line.startswith("  File ")]
    after = [line for line in lines[frames[0] :] if not line.startswith(" ")] if frames else []
    line = after[0] if after and "Traceback" in message else lines[0]
    return line.partition(" Its last output")[0].partition(" If ")[0].rstrip(".") + "."

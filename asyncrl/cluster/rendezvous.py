"""How the machines of a run meet: through files in its `.live`, which only its owner can enter.

The learner's machine publishes each attempt there, with a key, and keeps a heartbeat going.
"""

import contextlib
import sys
import time
from pathlib import Path

import cloudpickle

from asyncrl.errors import PartFailed
from asyncrl.launch.launcher import Job
from asyncrl.rpc.curve import make_key
from asyncrl.runs.files import replacing
from asyncrl.training.attempt import LIVE, Attempt

_SECONDS_PER_BEAT = 0.5


def host(attempt: Attempt, job: Job) -> None:
    """Publish it. While `job` runs, it beats and raises what has failed on other machines."""
    make_key(attempt.folder)
    with replacing(attempt.folder / "attempt", durable=False) as file:
        file.write(cloudpickle.dumps((list(sys.path), cloudpickle.dumps(attempt))))
    on_tick, due = job.on_tick, 0.0

    def beat() -> None:
        nonlocal due
        on_tick()
        if time.monotonic() > due and is_on(attempt):
            due = time.monotonic() + _SECONDS_PER_BEAT
            with replacing(attempt.run / LIVE / "heartbeat", durable=False) as file:
                file.write(f"{attempt.name} {due}".encode())
            if (failure := attempt.folder / "failure").exists():
                error = cloudpickle.loads(failure.read_bytes())
                failure.unlink()
                raise error

    def end() -> None:
        with contextlib.suppress(OSError):
            (attempt.folder / "over").touch()

    job.on_tick, job.on_end = beat, end


def report(attempt: Attempt, error: PartFailed) -> None:
    """The folder is gone only if the attempt has ended."""
    with contextlib.suppress(OSError), replacing(attempt.folder / "failure") as file:
        file.write(cloudpickle.dumps(error))


def is_on(attempt: Attempt) -> bool:
    return attempt.folder.exists() and not (attempt.folder / "over").exists()


def read_heartbeat(run: Path) -> str | None:
    """The current attempt's name, and a number that keeps changing while it lives."""
    try:
        return (run / LIVE / "heartbeat").read_text()
    except OSError:
        return None


def read_attempt(run: Path, heartbeat: str) -> Attempt | None:
    try:
        published = (run / LIVE / heartbeat.split()[0] / "attempt").read_bytes()
    except OSError:
        return None
    path, attempt = cloudpickle.loads(published)
    sys.path[:0] = [entry for entry in path if entry not in sys.path]
    return cloudpickle.loads(attempt)

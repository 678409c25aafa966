"""Runs a command to its end or its time-out, and leaves none of its processes behind."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from asyncrl import cpu

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# Loopback is the only network, and processes and shared memory end with the command.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc", "sh", "-c"),
    'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && "$0" "$@"',
]
_CHANGE = 0.01
_POLL_SECONDS = 0.02
_INTERRUPTED = 130, -signal.SIGINT
_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}  # Or start-up would include compiling.


class Failed(Exception):
    """Its message is published, so it has no path or address."""


class Finished(NamedTuple):
    began: float
    memory: list[tuple[float, float]]
    """The time and the megabytes that its processes held together, in samples a second apart."""

    def most_megabytes(self, since: float = 0.0) -> float:
        """The peak from that time on, or the last sample if there is none so late."""
        last = self.memory[-1][1] if self.memory else 0.0
        return max((size for clock, size in self.memory if clock >= since), default=last)


def run(
    command: list[Any],
    folder: Path,
    timeout: float,
    makes: str = "",
    until: Callable[[], bool] | None = None,
    **variables: str,
) -> Finished:
    """It has also failed if the file that it `makes` is not in the folder.

    `until` is asked many times a second. Once it holds, the command gets one SIGINT.
    """
    log, began = folder / "output.log", time.time()
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=HERE,
                env=os.environ | _BYTECODE | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        except OSError as error:
            raise Failed(f"{Path(command[0]).name}: {error.strerror}") from None
    family, sample_at, interrupted = _Family(process.pid), began, False
    try:
        while process.poll() is None and (now := time.time()) - began < timeout:
            if until and not interrupted and (interrupted := until()):
                process.send_signal(signal.SIGINT)
            if now >= sample_at and not interrupted:
                family.sample()
                sample_at = now + 1
            time.sleep(_POLL_SECONDS if until else 0.2)
        status = process.poll()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for member in family.members:  # Some may have left the group.
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.wait()
    if (status == 0 or (interrupted and status in _INTERRUPTED)) and (folder / makes).exists():
        return Finished(began, family.samples)
    text = log.read_text(errors="replace")
    print(text[-3000:], flush=True)
    raise Failed(f"timed out after {timeout:.0f} s" if status is None else reason(text, status))


def reason(output: str, status: int) -> str:
    errors = re.findall(r"(?m)^(?:\S*(?:Error|Exception|ERROR)|unshare|mount|sh): .*", output)
    last = errors[-1] if errors else f"stopped early, with status {status}"
    return re.sub(r"\S*[/\\]\S*|\S*\w\.\w+\.\w+:\d+\S*|host=\S+", "...", last)[:160]


class _Family:
    """A process and its descendants, and the megabytes that they have held over time."""

    def __init__(self, pid: int) -> None:
        self.members: set[psutil.Process] = set()
        self.samples: list[tuple[float, float]] = []
        self._pid, self._rough, self._exact = pid, 0.0, 0.0

    def sample(self) -> None:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(self._pid)
            self.members |= {parent, *parent.children(recursive=True)}
        # The exact figure walks every page, on a core that the side may need.
        if abs((rough := self._megabytes("status", "Rss")) - self._rough) > _CHANGE * self._rough:
            self._exact, self._rough = self._megabytes("smaps_rollup", "Pss_"), rough
        self.samples.append((time.time(), self._exact))

    def _megabytes(self, file: str, measure: str) -> float:
        """Without the pages of libraries. In Pss, those that processes share count once."""
        text = ""
        for process in self.members:
            with contextlib.suppress(OSError):
                text += Path(f"/proc/{process.pid}/{file}").read_text()
        return sum(map(int, re.findall(rf"{measure}(?:Anon|Shmem):\s*(\d+)", text))) / 1000


def machine() -> str:
    return f"{cpu.model()}, {cpu.cores()} cores"

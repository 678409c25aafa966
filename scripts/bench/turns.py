"""A side that starts once, is paused as soon as it is warm, and is then timed in turns.

Starting and compiling take longer than a window does, so all sides do that side by side.
"""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import figures
import psutil
from job import EPISODES, Job
from shell import HERE, Failed, reason
from window import Window

from asyncrl.runs.metrics import MetricsFile

SETTLING = 1.0
"""Seconds of each turn that are not timed, in which queues refill and clocks come up to speed."""
POLL_SECONDS = 0.01
_OURS = "run.log_seconds=0.2", "faults.timeout=86400", "faults.restarts=0"
"""Rows come often enough for a short window, and a pause does not pass for a fault."""
_GUARD = 'while read -r line; do paused=$line; done; kill -KILL "-$0"; kill -CONT $paused'
"""If this process is killed, the side is too. Its paused parts must then run, so as to end."""
_OF_SUMMARY = "compiled", "cuda_graphs"


class Entrant(NamedTuple):
    job: Job
    script: str = ""
    """Of a peer, which writes rows as asyncrl's metrics.jsonl has them."""
    overrides: str = ""
    """Of `asyncrl train`, if there is no script."""


class Running:
    def __init__(self, entrant: Entrant) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        folder, job = Path(self._temporary.name), entrant.job
        self._entrant, self._run, self._output = entrant, folder / "run", folder / "output.log"
        if entrant.script:
            self._run.mkdir()
            job = dataclasses.replace(job, folder=str(self._run), live=True)
            words = [entrant.script, json.dumps(dataclasses.asdict(job))]
        else:
            words = ["-m", "asyncrl", "train", *entrant.overrides.split(), *_OURS]
            words += [f"device={job.device}", f"stop.steps={job.steps}", f"stop.window={EPISODES}"]
            words += [f"run.dir={self._run}", *([] if job.compile else ["compile=false"])]
        # Nothing is shared, so that a paused side cannot hold a lock that another waits for.
        private = "TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "ASYNCRL_HOME"
        variables = dict.fromkeys(private, str(folder)) | {
            "JAX_PLATFORMS": job.device,  # Or JAX would take the CPU where it finds no GPU.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "PYTHONUNBUFFERED": "1",
        }
        self._began, self._metrics = time.time(), MetricsFile(self._run)
        self._warming, self._warm_up = Window(job.warm_up, None), 0.0
        with self._output.open("w") as output:
            self._process = psutil.Popen(
                [sys.executable, *words],
                cwd=HERE,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self._guard = subprocess.Popen(
            ["sh", "-c", _GUARD, str(self._process.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
            text=True,
        )
        self.steps = 0
        self._family: set[psutil.Process] = set()

    def pause_if_warm(self) -> bool:
        self._follow(self._warming)
        if self._warming.start:
            self._warm_up = time.time() - self._began
            self._pause()
        return bool(self._warming.start)

    def turn(self, seconds: float, timeout: float) -> dict[str, Any]:
        """Resumes the side, times it for so many seconds, and pauses it again."""
        window, until = Window(0, seconds), time.monotonic() + timeout
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        time.sleep(SETTLING)
        self._metrics.read_new()
        while not window.over:
            if time.monotonic() > until:
                raise Failed(f"had not been timed in full after {timeout:.0f} s")
            time.sleep(POLL_SECONDS)
            self._follow(window)
        self._pause()
        result = figures.of_window(window, self._began) | {"warm_up": self._warm_up}
        if not self._entrant.script:
            summary = json.loads((self._run / "summary.json").read_text())
            result |= {key: summary.get(key, False) for key in _OF_SUMMARY}
        return result

    def close(self) -> str:
        """Ends its processes, and gives what they printed."""
        self._pause()
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with self._guard:
            self._guard.kill()
        self._process.wait()
        with self._temporary:
            return self._output.read_text(errors="replace")

    def _follow(self, window: Window) -> None:
        # Only the newest row is known to be of this moment.
        for row in self._metrics.read_new()[-1:]:
            self.steps, compiling = row["env_steps"], row.get("compile_seconds") or 0.0
            window.add(self.steps, time.time(), row["return_mean"], compiling)
        if (status := self._process.poll()) is not None:
            raise Failed(reason(self._output.read_text(errors="replace"), status))

    def _pause(self) -> None:
        """By descent, since parts have groups of their own. One may start another meanwhile."""
        paused: set[psutil.Process] = set()
        self._family.add(self._process)
        while running := self._family - paused:
            for process in running:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            paused |= running
            with contextlib.suppress(psutil.NoSuchProcess):
                self._family |= set(self._process.children(recursive=True))
        print(*(process.pid for process in paused), file=self._guard.stdin, flush=True)

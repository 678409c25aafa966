"""One run of one side. Peers import this too, so it needs only the standard library."""

import json
import os
import statistics
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from window import Window

EPISODES = 20
"""How many a mean return is of."""
SOLVED = 475
_SECONDS_PER_ROW = 0.05


@dataclass(frozen=True)
class Job:
    """The defaults are those of `ppo-cartpole`."""

    steps: int = 10**9
    seconds: float | None = None
    """How long it is timed for after its warm-up. With none, it runs for all of its steps."""
    until_solved: bool = False
    warm_up: int = 1
    """Steps to train on before the timing starts."""
    algorithm: str = "ppo"
    env: str = "CartPole-v1"
    envpool: bool = False
    envs: int = 64
    rollout: int = 32
    minibatch: int = 512
    epochs: int = 4
    lr: float = 1e-3
    anneal_lr: bool = False
    anneal_clip: bool = False
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy: float = 0.0
    learning_starts: int = 0
    model: str = ""
    """A language model. Steps are then the tokens of its replies."""
    simulations: int = 1
    """For each move of a search. The rate is then of simulations, though steps are moves."""
    tool: bool = False
    continuous: bool = False
    device: str = "cpu"
    compile: bool = True
    """Off only in a rehearsal of the workloads on a GPU."""
    script: str = ""
    """Of a peer that is a script in a checkout."""
    live: bool = False
    """The side writes metrics.jsonl as it goes, and is timed and ended from outside."""
    threads: int = 1
    """Of torch. 0 is for a peer that does not compute with torch."""
    workers: int = 0
    """Processes that step envs. With none, the learner's process does."""
    seed: int = 0
    folder: str = ""

    @property
    def batch(self) -> int:
        return self.envs * self.rollout

    @property
    def atari(self) -> bool:
        return "Pong" in self.env or "Breakout" in self.env

    @classmethod
    def given(cls) -> "Job":
        return cls(**json.loads(sys.argv[1]))


class Recorder:
    """A peer's learning curve, as `[steps trained on, Unix time, mean return]` for each update."""

    def __init__(self, job: Job) -> None:
        self.returns: deque[float] = deque(maxlen=EPISODES)
        self._job, self._window = job, Window(job.warm_up, job.seconds)
        self._row_at = 0.0

    def trained(self, steps: int) -> None:
        """Ends the process once the job is done, because not every peer stops when asked to."""
        if not steps:
            return
        job, window = self._job, self._window
        if job.live:
            self._write_row(steps)
            return
        window.add(steps, time.time(), score := self._score())
        if window.over or steps >= job.steps or (job.until_solved and (score or 0) >= SOLVED):
            Path(job.folder, "curve.json").write_text(json.dumps(window.curve))
            os._exit(0)

    def _score(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None

    def _write_row(self, steps: int) -> None:
        if (now := time.monotonic()) >= self._row_at:
            self._row_at = now + _SECONDS_PER_ROW
            with Path(self._job.folder, "metrics.jsonl").open("a") as file:
                file.write(json.dumps({"env_steps": steps, "return_mean": self._score()}) + "\n")

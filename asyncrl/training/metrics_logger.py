"""What the learner writes about its run: rows of metrics, and the summary. It also gives the
learner's figures to watchers."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from asyncrl.config.plan import Plan
from asyncrl.config.schema import EVAL_RETURN
from asyncrl.rpc import meter
from asyncrl.rpc.meter import Recording
from asyncrl.runs.faults import count_faults
from asyncrl.runs.folder import write_summary
from asyncrl.runs.metrics import MetricsFile
from asyncrl.tally import Tally
from asyncrl.training.progress import Progress
from asyncrl.training.report import verdicts

_NEXT_STAGE = {"logging": "waiting", "waiting": "update", "update": "logging"}


class MetricsLogger:
    def __init__(self, folder: Path, plan: Plan, progress: Progress) -> None:
        self.tally = Tally()
        self.batch = Tally()
        """The metrics of the batch in hand, which go into `tally` once it has been trained on."""
        self.learner_seconds: defaultdict[str, float] = defaultdict(float)
        self.actor_seconds: dict[str, dict[str, float]] = {}
        self._folder, self._plan, self._interval = folder, plan, plan.config.run.log_seconds
        self._progress = progress
        self._file = MetricsFile(folder)
        self._written = progress.env_steps, progress.seconds
        self._longest_lag = 0
        self._evaluations: list[dict[str, float]] = []
        """The evaluations that have yet to be written, each in a row of its own."""
        self.compiled = self.cuda_graphs = False
        self.compile_seconds = {"update": 0.0, "waiting": 0.0}
        """The learner's time counts as `update`, and the actors' as the learner's `waiting`."""
        self._lap: tuple[str, float] | None = None
        """The stage that the learner is in, and when it began."""
        self._meter = meter.current()
        self._meter.notes |= verdicts(plan)
        self._meter.report(self._figures)
        self._meter.tracers.append(self._tracing)

    def add_lap(self, stage: str, began: float, ended: float) -> None:
        """The learner has finished that stage, and begins the next."""
        self.learner_seconds[stage] += ended - began
        self._meter.span("stage", stage, began, ended)
        self._lap = _NEXT_STAGE[stage], ended

    def add_lags(self, lags: np.ndarray) -> None:
        self.batch.add("policy_lag", lags)
        self._longest_lag = max(self._longest_lag, int(lags.max()))
        self._meter.counts.update(lag_sum=int(lags.sum()), lag_count=lags.size)

    def add_evaluation(self, figures: dict[str, float]) -> None:
        self._evaluations.append({name: float(x) for name, x in figures.items()})

    def write_if_due(self) -> None:
        seconds = self._progress.seconds
        interval = min(30, max(0.2, seconds / 500)) if self._interval is None else self._interval
        if seconds - self._written[1] >= interval or not self._written[0] or self._evaluations:
            self.write("running")

    def write_last_rows(self) -> None:
        """Write the metrics that no row has yet, and leave the summary as it is."""
        self._write_rows(sum(self.compile_seconds.values()), last=True)

    def write(self, status: str, reason: str | None = None) -> None:
        progress = self._progress
        compiling = sum(self.compile_seconds.values())
        self._write_rows(compiling, last=status != "running")
        actors: Counter[str] = Counter()
        for seconds in self.actor_seconds.values():
            waiting = max(seconds.get("waiting", 0) - self.compile_seconds["update"], 0)
            actors.update(seconds | {"waiting": waiting})
        del actors["compiling"]
        time = {"actors": _shares(actors), "learner": _shares(self.learner_seconds)}
        summary = summarise(self._folder, self._plan, status, progress, reason, time)
        summary |= {"compiled": self.compiled, "compile_seconds": compiling}
        summary["cuda_graphs"] = self.cuda_graphs
        write_summary(self._folder, summary)

    def _figures(self) -> dict[str, float]:
        progress, seconds = self._progress, self.learner_seconds.copy()
        if self._lap:
            stage, began = self._lap
            seconds[stage] += perf_counter() - began
        counts = {"steps": progress.env_steps, "updates": progress.updates}
        return (
            {f"seconds/{x}": seconds[x] for x in seconds} | counts | {"version": progress.version}
        )

    @contextlib.contextmanager
    def _tracing(self, recording: Recording) -> Iterator[None]:
        """Add the stage that is unfinished when a trace ends."""
        yield
        if self._lap:
            recording.add("stage", *self._lap, perf_counter())

    def _write_rows(self, compiling: float, last: bool) -> None:
        """With no new steps, only evaluations and the end of the run make a row."""
        progress = self._progress
        if (steps := progress.env_steps - self._written[0]) < 0 or not progress.seconds:
            return
        figures = progress.figures() | ({"compile_seconds": compiling} if compiling else {})
        news: dict[str, float] = self.tally.take_means() if steps or last else {}
        if steps:
            figures["steps_per_second"] = steps / (progress.seconds - self._written[1])
            news["policy_lag_max"] = self._longest_lag
            self._written, self._longest_lag = (progress.env_steps, progress.seconds), 0
        *earlier, latest = self._evaluations or [{}]
        self._evaluations = []
        for row in filter(None, [*earlier, news | latest]):
            self._file.append(figures | row)


def summarise(
    folder: Path,
    plan: Plan,
    status: str,
    progress: Progress,
    reason: str | None = None,
    time: dict[str, Any] | None = None,
) -> dict[str, Any]:
    best = plan.config.checkpoint
    by_return = (best.metric, best.mode) == (EVAL_RETURN, "max")
    return {
        "name": plan.name,
        "status": status,
        "stopped_by": reason,
        **progress.figures(),
        "best_eval_return": progress.best_score if by_return else None,
        "best_score": progress.best_score,
        "restarts": count_faults(folder),
        "repeatable": not plan.unrepeatable,
        "weights_digest": progress.weights_digest,
        "precision": plan.precision,
        "compiled": False,
        "cuda_graphs": False,
        "compile_seconds": 0.0,
        "time": time or {},
    }


def _shares(seconds: Mapping[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {stage: round(x / total, 4) for stage, x in seconds.items()} if total else {}

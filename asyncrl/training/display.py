"""Tells the user how a run is going, in plain lines."""

import datetime
from pathlib import Path
from typing import Any

from asyncrl.config.plan import Plan
from asyncrl.launch.output import printable
from asyncrl.runs.metrics import Row
from asyncrl.training.report import closing_report, rate

_SECONDS_PER_LINE = 5.0


class Display:
    """The calls come in order: `start`, `show` for each row, `close`, and `finish` on success."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._said_at: float | None = None
        self.evaluation: float | None = None

    def say(self, text: str) -> None:
        if not self._quiet:
            print(printable(text), flush=True)

    def start(self, plan: Plan, folder: Path, earlier: list[Row], step: int) -> None:
        """`step` is that of the checkpoint, and `earlier` are the rows of metrics up to it."""
        self.plan, config = plan, plan.config
        chosen = " (auto)" if config.inference == "auto" else ""
        self.say(f"{plan.algorithm.__name__} on {plan.spec.source.name}, in {folder}")
        actors = f"actors={config.actors.processes}x{plan.envs_per_actor} "
        acting = f"{actors}inference={plan.inference}{chosen} " if plan.has_loops else ""
        if plan.steps_in_learner:
            acting = f"envs={plan.env_count}, as tensors in the learner's process. "
        learners = f"learners={config.learners.count} " * (config.learners.count > 1)
        precision = f" precision={plan.precision}" * (plan.precision != "float32")
        self.say(
            f"{acting}{learners}device={plan.device}{precision} launcher={config.launcher} "
            f"seed={config.seed}"
        )
        self.say(_repeating(plan, resumed=step > 0))
        if (update := plan.compiling.from_update) is not None:
            steps = "train and act steps" if plan.compiling.acting else "train step"
            when = f" after {update:,} updates" if update else ""
            why = ", since the run is long (compile=auto)" * (config.compile == "auto")
            self.say(f"Compiling the {steps}{when}{why}. That can take a minute the first time.")
        for note in plan.notes:
            self.say(note)
        if step:
            self.say(f"Going on from step {step:,}.")

    def show(self, row: Row) -> None:
        self.evaluation = row.get("eval/return_mean", self.evaluation)
        interval = max(_SECONDS_PER_LINE, row["seconds"] / 100)
        if self._said_at is None or row["seconds"] - self._said_at >= interval:
            self._said_at = row["seconds"]
            self.say(f"{self.steps(row)}  {self.figures(row)}")

    def close(self) -> None:
        pass

    def finish(self, summary: dict[str, Any]) -> None:
        self.say(closing_report(summary, self.plan))

    def fraction(self, row: Row) -> float | None:
        """Of the way to whichever of `stop.steps` and `stop.seconds` is nearer."""
        stop = self.plan.config.stop
        limits = {"env_steps": stop.steps, "seconds": stop.seconds}
        return max((min(row[key] / x, 1.0) for key, x in limits.items() if x), default=None)

    def steps(self, row: Row) -> str:
        total = self.plan.config.stop.steps
        return f"step {row['env_steps']:,}" + (f"/{total:,}" if total else "")

    def figures(self, row: Row) -> str:
        score = "-" if row["return_mean"] is None else f"{row['return_mean']:,.5g}"
        words = [f"return {score}", f"{rate(row['env_steps'] / row['seconds'])}"]
        if self.evaluation is not None:
            words.insert(1, f"eval {self.evaluation:,.5g}")
        if (success := row.get("info/is_success")) is not None:
            words.insert(1, f"success {success:.0%}")
        if done := self.fraction(row):
            left = datetime.timedelta(seconds=round(row["seconds"] * (1 - done) / done))
            words.append(f"{left} left")
        return "  ".join(words)


def _repeating(plan: Plan, resumed: bool) -> str:
    config = plan.config
    if plan.unrepeatable:
        return f"This run is not repeatable: {plan.unrepeatable}."
    if resumed:
        return "Envs start new episodes, so this will differ from a run that was never stopped."
    unless = ["the order of calls changes a service's answers"] * bool(config.services)
    unless += ["stop.seconds ends it or sets a schedule"] * bool(config.stop.seconds)
    by_loop = config.deciding_metrics().get("stop.metric", "").startswith("loop/")
    unless += ["stop.metric ends it, since a Loop's metrics count as they arrive"] * by_loop
    unless += ["a callback goes by the clock or by a Loop's metrics"] * bool(config.callbacks)
    return "This run is repeatable" + f", unless {' or '.join(unless)}" * bool(unless) + "."

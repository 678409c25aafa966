"""The latest value of each metric, for callbacks and for the settings that name one."""

import math
import sys
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

from asyncrl.config.schema import Config, is_episode_mean
from asyncrl.envs import info
from asyncrl.errors import ConfigError, suggest
from asyncrl.training.progress import Progress

# After so many, a metric that has yet to appear is taken to be misnamed.
_EVALUATIONS, _BATCHES, _EPISODES, _STEPS = 3, 20, 100, 1_000_000


class MetricWatcher:
    """It goes by batches and not by rows of metrics.jsonl, which depend on the clock."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._stop, self._progress = config.stop, progress
        self._deciding = config.deciding_metrics()
        self._latest: dict[str, float] = {}
        self._recent: defaultdict[str, deque[list[float]]] = defaultdict(deque)
        """The sum and the count in each batch, of a Loop's metric that decides something."""
        chosen = [key for key in config.run.info_keys if key != info.SUCCESS]
        self._unseen = {info.PREFIX + key: "run.info_keys" for key in chosen}
        self._unseen |= {x: key for key, x in self._deciding.items() if x not in progress.watched}
        self._began = progress.episodes, progress.env_steps
        self._batches = self._evaluations = 0
        self._hooked = bool(config.eval.every and config.evaluation_callbacks())

    def metrics(self) -> dict[str, Any]:
        return self._progress.figures() | self._latest

    def add(self, sums: Mapping[str, list[float]]) -> None:
        """Take in the sums of one batch's metrics."""
        self._batches += "learner/loss" in sums
        self._latest |= {name: total / count for name, (total, count) in sums.items()}
        for name in sums.keys() & self._deciding.values():
            value = (
                self._over_window(name, sums[name]) if name[:5] == "loop/" else self._latest[name]
            )
            if value is not None:
                self._progress.watched[name] = value

    def add_evaluation(self, figures: Mapping[str, float]) -> None:
        self._evaluations += 1
        self._latest = {k: x for k, x in self._latest.items() if not k.startswith("eval/")}
        self._latest |= figures
        self._progress.watched |= {k: figures[k] for k in figures.keys() & self._deciding.values()}

    def check_names(self, ended: bool = False) -> None:
        """Warn once of each that has not appeared. Raise if the run could then never end."""
        if not self._unseen:
            return
        known, stop = [k for k, x in self.metrics().items() if x is not None], self._stop
        for name, key in list(self._unseen.items()):
            if name not in known and not (ended or self._is_overdue(name)):
                continue
            del self._unseen[name]
            if name in known:
                continue
            near = suggest(name, known)
            message = f"{key} names the metric {name}, which has not appeared. "
            message += (
                f"{near} " * near.startswith("Did") + f"There are: {', '.join(sorted(known))}."
            )
            limited = ended or stop.steps or stop.seconds
            if name == self._deciding.get("stop.metric") and not limited:
                raise ConfigError(
                    f"{message} Resume with another stop.metric, or with stop.steps if this one "
                    "comes only later."
                )
            print(f"warning: {message}", file=sys.stderr, flush=True)

    def _is_overdue(self, name: str) -> bool:
        progress = self._progress
        if name.startswith("eval/"):
            return self._evaluations >= _EVALUATIONS
        played = progress.episodes - self._began[0] >= max(self._stop.window, _EPISODES)
        played = played or progress.env_steps - self._began[1] >= _STEPS
        if name.startswith(info.PREFIX):
            return played
        if is_episode_mean(name):
            return played and bool(progress.recent)
        trained = self._batches >= _BATCHES
        if name.startswith("callback/"):
            return played and trained and (self._evaluations >= _EVALUATIONS or not self._hooked)
        return played if name.startswith("loop/") else trained

    def _over_window(self, name: str, new: list[float]) -> float | None:
        """The mean of the fewest latest batches that have `stop.window` values between them."""
        (recent := self._recent[name]).append(new)
        count = sum(x[1] for x in recent)
        while count - recent[0][1] >= self._stop.window:
            count -= recent.popleft()[1]
        return math.fsum(x[0] for x in recent) / count if count >= self._stop.window else None

"""How far a run has come, and whether that is far enough."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from asyncrl.config.schema import RETURN, Mode, StopConfig, is_of_episodes
from asyncrl.envs import info
from asyncrl.records import Episode


@dataclass
class Progress:
    """It is saved in checkpoints. Steps and episodes count once they have been trained on."""

    env_steps: int = 0
    updates: int = 0
    episodes: int = 0
    version: int = 0
    seconds: float = 0.0
    recent: list[Episode] = field(default_factory=list)
    best_score: float | None = None
    masked: list[str] = field(default_factory=list)
    """The policies that have been trained with action masks."""
    weights_digest: str | None = None
    watched: dict[str, float] = field(default_factory=dict)
    """The latest values of the metrics that settings name, other than those of `figures`."""

    def __post_init__(self) -> None:
        self.recent = [Episode(*episode) for episode in self.recent]  # They are saved as tuples.

    def add(self, steps: int, episodes: list[Episode], window: int) -> None:
        self.env_steps += steps
        self.episodes += len(episodes)
        self.recent = (self.recent + episodes)[-window:]
        self.version += 1

    def note_masks(self, policies: list[str]) -> None:
        self.masked = sorted({*self.masked, *policies})

    def reason_to_stop(self, stop: StopConfig) -> str | None:
        """The setting whose limit has been met, if any."""
        if stop.score is not None and reaches(
            self.value_of(stop.metric, stop.window), stop.score, stop.mode
        ):
            return "stop.score"
        if stop.steps is not None and self.env_steps >= stop.steps:
            return "stop.steps"
        if stop.seconds is not None and self.seconds >= stop.seconds:
            return "stop.seconds"
        return None

    def value_of(self, metric: str, window: int) -> float | None:
        """A mean over episodes has none until there are `window` of them."""
        if metric in self.watched:
            return self.watched[metric]
        if is_of_episodes(metric) and len(self.recent) < window:
            return None
        if metric == RETURN:
            return statistics.fmean([episode.score for episode in self.recent[-window:]])
        return self.figures(window).get(metric)

    def figures(self, window: int = 0) -> dict[str, Any]:
        """What metrics.jsonl and summary.json both have."""
        recent = self.recent[-window:]
        means = [statistics.fmean(column) for column in zip(*(x[:2] for x in recent), strict=True)]
        return {
            "env_steps": self.env_steps,
            "updates": self.updates,
            "episodes": self.episodes,
            "return_mean": means[0] if means else None,
            "length_mean": means[1] if means else None,
            "seconds": self.seconds,
            "steps_per_second": self.env_steps / self.seconds if self.seconds else 0.0,
            **info.metrics(recent),
        }


def reaches(value: float | None, bar: float | None, mode: Mode) -> bool:
    """Any number reaches a `bar` of None."""
    if value is None or math.isnan(value):
        return False
    return bar is None or (value >= bar if mode == "max" else value <= bar)

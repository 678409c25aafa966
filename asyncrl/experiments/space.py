"""A search space: the values that each setting may take, written in Hydra's grammar."""

import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from hydra.core.override_parser.types import IntervalSweep

from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.errors import ConfigError, suggest
from asyncrl.runs.files import read_yaml

_FACTORS = 0.8, 1.25
"""Of a perturbation."""


class Interval(NamedTuple):
    """Of whole numbers, if its ends are."""

    low: float
    high: float
    log: bool

    def examples(self) -> list[Any]:
        return [self.low, self.high]

    def suggest(self, trial: Any, key: str) -> Any:
        draw = trial.suggest_int if isinstance(self.low, int) else trial.suggest_float
        return self._fit(draw(key, self.low, self.high, log=self.log))

    def as_parameter(self, value: Any) -> Any:
        return value

    def sample(self, rng: random.Random) -> Any:
        if self.log:
            return self._fit(math.exp(rng.uniform(math.log(self.low), math.log(self.high))))
        return self._fit(rng.uniform(self.low, self.high))

    def perturb(self, value: Any, rng: random.Random) -> Any:
        if not (isinstance(value, int | float) and value):
            return self.sample(rng)
        moved = value * rng.choice(_FACTORS)
        if isinstance(self.low, int):
            moved = math.ceil(moved) if moved > value else math.floor(moved)
        return self._fit(moved)

    def _fit(self, value: float) -> Any:
        """Three digits are enough to search with, and can be read and typed."""
        value = round(value) if isinstance(self.low, int) else float(f"{value:.3g}")
        return min(max(value, self.low), self.high)


class Choices(NamedTuple):
    values: list[Any]

    def examples(self) -> list[Any]:
        return self.values

    def suggest(self, trial: Any, key: str) -> Any:
        """By position, since Optuna cannot hold a list such as `model.hidden`."""
        return self.values[trial.suggest_categorical(key, list(range(len(self.values))))]

    def as_parameter(self, value: Any) -> Any:
        return self.values.index(value)

    def sample(self, rng: random.Random) -> Any:
        return rng.choice(self.values)

    def perturb(self, value: Any, rng: random.Random) -> Any:
        """To a neighbour in the list."""
        if value not in self.values:
            return self.sample(rng)
        moved = self.values.index(value) + rng.choice([-1, 1])
        return self.values[min(max(moved, 0), len(self.values) - 1)]


Space = dict[str, Interval | Choices]


def parse_space(words: Sequence[str]) -> Space:
    space: Space = {}
    for word in words:
        if not isinstance(sweep := overrides.sweep_of(word), IntervalSweep):
            values = [x.value for (x,) in overrides.parse([word], multirun=True)]
            space[overrides.key_of(word)] = Choices(values)
            continue
        assert sweep.start is not None and sweep.end is not None
        interval = Interval(sweep.start, sweep.end, "log" in sweep.tags)
        if not (interval.low < interval.high and math.isfinite(interval.high - interval.low)):
            raise ConfigError(f"{word} needs two finite ends, with the lower one first.")
        if interval.log and interval.low <= 0:
            raise ConfigError(f"{word} is on a log scale, so it must start above 0.")
        space[overrides.key_of(word)] = interval
    return space


def default_words(composer: Composer, algorithm: type, held: Sequence[str]) -> list[str]:
    """From `search/NAME.yaml` of the algorithm, or of its nearest base class that has one."""
    paths = (composer.find(f"search/{cls.__name__.lower()}.yaml") for cls in algorithm.__mro__)
    ranges = read_yaml(path := next(filter(None, paths)))
    for key in (key for key, x in ranges.items() if not overrides.sweep_of(f"{key}={x}")):
        raise ConfigError(
            f"{path} gives {key} no range. Write lines such as `algo.lr: interval(1e-4, 1e-2)`."
        )
    for key in (key for key in held if key not in ranges):
        raise ConfigError(f"--hold {key} is not in the search space. {suggest(key, ranges)}")
    return [f"{key}={x}" for key, x in ranges.items() if key not in held]

"""A search space: the values that each setting may take, written in Hydra's grammar."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from hydra.core.override_parser.types import IntervalSweep

from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.errors import ConfigError, suggest
from asyncrl.runs.files import read_yaml

_FACTORS = 0.8, 1.25
"""A perturbation multiplies a number by one of these."""


class Interval(NamedTuple):
    """Any number between two ends. If the ends are whole numbers, so is every value."""

    low: float
    high: float
    log: bool

    def examples(self) -> list[float]:
        return [self.low, self.high]

    def sample(self, rng: random.Random) -> float:
        if self.log:
            return self.rounded(math.exp(rng.uniform(math.log(self.low), math.log(self.high))))
        return self.rounded(rng.uniform(self.low, self.high))

    def perturb(self, value: object, rng: random.Random) -> float:
        if not (isinstance(value, int | float) and value):
            return self.sample(rng)
        moved = value * rng.choice(_FACTORS)
        if isinstance(self.low, int):
            moved = math.ceil(moved) if moved > value else math.floor(moved)
        return self.rounded(moved)

    def rounded(self, value: float) -> float:
        """Three digits are enough to search with, and can be read and typed."""
        value = round(value) if isinstance(self.low, int) else float(f"{value:.3g}")
        return min(max(value, self.low), self.high)


class Choices(NamedTuple):
    values: list[object]

    def examples(self) -> list[object]:
        return self.values

    def sample(self, rng: random.Random) -> object:
        return rng.choice(self.values)

    def perturb(self, value: object, rng: random.Random) -> object:
        """Move to a neighbour in the list."""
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
    """Read the `search/NAME.yaml` of the algorithm, or of its nearest base class that has one."""
    paths = (composer.find(f"search/{cls.__name__.lower()}.yaml") for cls in algorithm.__mro__)
    ranges = read_yaml(path := next(filter(None, paths)))
    for key in (key for key, x in ranges.items() if not overrides.sweep_of(f"{key}={x}")):
        raise ConfigError(
            f"{path} gives {key} no range. Write lines such as `algo.lr: interval(1e-4, 1e-2)`."
        )
    for key in (key for key in held if key not in ranges):
        raise ConfigError(f"--hold {key} is not in the search space. {suggest(key, ranges)}")
    return [f"{key}={x}" for key, x in ranges.items() if key not in held]

"""Parses overrides, typed in Hydra's grammar or passed to `train`, and applies them to a config."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep
from hydra.errors import HydraException

from asyncrl import settings
from asyncrl.config.callbacks import by_name
from asyncrl.errors import ConfigError

# Paths and names, which stay as typed even if they look like numbers or lists.
_TEXT_KEYS = ("run.dir", "run.name", "init_from", "algo.dataset")
_BY_NAME = ("services.", "callbacks.")

MOST_TRIALS = 10_000


class Override(NamedTuple):
    key: str
    value: Any
    delete: bool = False


def parse(words: Sequence[str], multirun: bool = False) -> list[list[Override]]:
    """The overrides of each trial. There is one trial unless `multirun` allows sweeps."""
    parser = OverridesParser.create()
    options = [_options(parser, word, multirun) for word in words]
    _check_trials(math.prod(map(len, options)), "This sweep")
    return [list(x) for x in itertools.product(*options)]


def split_hydra(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split words into the overrides of a run's settings and the overrides of Hydra's settings."""
    hydras = [word for word in words if re.match(r"[+~]*hydra[./=]", word)]
    return [word for word in words if word not in hydras], hydras


def key_of(word: str) -> str:
    return word.lstrip("+~").partition("=")[0]


def sweep_of(word: str) -> Any:
    """Hydra's description of the values, if the word gives several."""
    if key_of(word) in _TEXT_KEYS:
        return None
    try:
        parsed = OverridesParser.create().parse_override(word)
    except HydraException:
        return None
    return parsed.value() if parsed.is_sweep_override() else None


def first_values(words: Sequence[str]) -> list[Override]:
    """The overrides of a sweep's first trial. A key that is drawn from an interval is left out."""
    parser = OverridesParser.create()
    listed = [word for word in words if not isinstance(sweep_of(word), IntervalSweep)]
    return [_options(parser, word, True)[0] for word in listed]


def as_typed(override: Override) -> str:
    key, value, delete = override
    if not isinstance(value, str):
        value = json.dumps(value, separators=(",", ":"), default=str)
    return f"~{key}" if delete else f"{key}={value}"


def from_values(values: Mapping[str, object], prefix: str = "") -> list[Override]:
    """An override for each leaf of nested dicts, whose keys may be dotted."""
    overrides = []
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key.count(".") > key.startswith(_BY_NAME):
            overrides.append(Override(key, value))  # An argument of the user's: keys stay whole.
        elif isinstance(value, Mapping):
            overrides += from_values(value, f"{key}.")
        else:
            overrides.append(Override(key, value))
    return overrides


def apply(values: dict[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    for key, value, delete in overrides:
        *groups, name = key.split(".")
        change = {name: value}
        for group in reversed(groups):
            change = {group: change}
        values = merge(values, change)
        if delete:
            parent = values
            for group in groups:
                parent = parent[group]
            del parent[name]
    return values


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `base` with `changes` on top, at every depth."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            below = base.get(key)
            if isinstance(below, str) and "." in below:  # `loop=my.Loop`, then `loop.scale=2`
                below = {"_target_": below}
            value = merge(below if isinstance(below, Mapping) else {}, value)
        merged[key] = value
    return merged


def _options(parser: OverridesParser, word: str, multirun: bool) -> list[Override]:
    if key_of(word) == "run.name":  # Python keeps bytes that the locale lacks as surrogates.
        word = word.encode(errors="surrogateescape").decode(errors="replace")
    key, equals, text = word.lstrip("+").partition("=")
    if not key or not (equals or word.startswith("~")):
        raise ConfigError(f"{word} is not an override. Write key=value, as in env=cartpole.")
    if split_hydra([word])[1]:
        raise ConfigError(f"{key} is one of Hydra's settings, which this command does not use.")
    if key in _TEXT_KEYS and text != "null" and text[:1] not in ("'", '"'):
        parts = text.split(",") if multirun and key == "init_from" else [text]
        return [Override(key, part) for part in parts]
    try:
        parsed = parser.parse_override(word)
    except HydraException:
        is_sweep = multirun and re.match(r"(tag|interval|range|choice|int)\(", text)
        if not is_sweep and text[:1] not in "[{'\"" and key.replace(".", "_").isidentifier():
            return [Override(key, text)]  # Text that Hydra's grammar would need quoted.
        raise ConfigError(
            f"{word} cannot be read. Check its brackets and quotes; a list is key=[64,64]."
        ) from None
    if not parsed.is_sweep_override():
        return [Override(parsed.key_or_group, parsed.value(), parsed.is_delete())]
    if not multirun:
        raise ConfigError(
            f"{word} has several values. To try each, add --multirun. A list is {key}=[1,2], "
            "and a large number is 1_000_000 or 1e6."
        )
    if not (parsed.is_choice_sweep() or parsed.is_range_sweep()):
        raise ConfigError(
            f"{word} cannot be swept. List the values, use range(start,stop), or search with "
            "asyncrl tune."
        )
    if parsed.is_range_sweep():
        values: Any = parsed.value()
        if not values.step:
            raise ConfigError(f"{word} has a step of 0, so it would never end.")
        if (values.stop - values.start) / values.step <= 0:
            raise ConfigError(f"{word} has no values. A range leaves out its end.")
        _check_trials((values.stop - values.start) / values.step, word)
    return [_options(parser, f"{key}={x}", False)[0] for x in parsed.sweep_string_iterator()]


def _check_trials(count: float, what: str) -> None:
    if count > MOST_TRIALS:
        raise ConfigError(
            f"{what} has {count:,.0f} trials, and the limit is {MOST_TRIALS:,}. Sweep fewer values."
        )


def changes_of(overrides: dict[str, object]) -> list[Override]:
    """The overrides that the keyword arguments of `train` or `resume` stand for."""
    if overrides.get("callbacks"):
        overrides = overrides | {"callbacks": by_name(overrides["callbacks"])}
    return from_values(settings.plain(overrides))

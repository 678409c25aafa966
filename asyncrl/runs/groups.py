"""Sorts runs into groups that differ only in their seeds, and warns of unfair comparisons. `asyncrl
runs compare`, `asyncrl runs plot` and the web registry all group runs with it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from asyncrl.errors import ConfigError, suggest
from asyncrl.runs.entries import Entry, span, spelled
from asyncrl.runs.intervals import ENOUGH_SEEDS, FEWEST_SEEDS

_EVEN = 0.9
"""Runs count as equally long if the shortest has this share of the longest run's steps."""
_UNNAMED = "algo", "kind", "run.name"
"""A label shows the values of these keys without `key=` before them."""


@dataclass(eq=False)
class Group:
    """The seeds of one method on one task. A method has the same label on every task."""

    label: str
    task: str
    entries: list[Entry] = field(default_factory=list)
    settings: dict[str, object] = field(default_factory=dict)
    """The settings that this group's runs share, and in which the groups differ."""
    counted: list[Entry] = field(default_factory=list)
    left_out: dict[Entry, str] = field(default_factory=dict)
    """The runs that are not `counted` in any score or figure, each with the reason."""

    @property
    def scores(self) -> np.ndarray:
        return np.array([x.score for x in self.counted], float)

    @property
    def title(self) -> str:
        return f"{self.label} on {self.task}"

    def count(self, metric: str = "score", unfinished: bool = False) -> None:
        """Fill `counted` with the latest run of each seed that finished with a score.

        With `unfinished`, any run that has not failed may count.
        """
        kept, self.left_out = dict[object, Entry](), {}
        for x in sorted(self.entries, key=lambda x: (x.created, x.place), reverse=True):
            if x.status == "failed" or (x.status != "finished" and not unfinished):
                self.left_out[x] = x.status
            elif x.score is None and not unfinished:
                self.left_out[x] = f"no {metric}"
            elif (later := kept.setdefault((x.policy, x.seed or x.id), x)) is not x:
                if keys := differing([x.settings, later.settings]):
                    raise ConfigError(
                        f"{x.place} and {later.place} have one seed and would be in one group, "
                        f"but differ in {_some(keys)}. Add that to --by."
                    )
                self.left_out[x] = f"same seed as {later.place}"
        # Resampling goes by position, so the order must not depend on how the runs were given.
        self.counted = sorted(kept.values(), key=lambda x: (x.policy, x.seed or x.id))


def group(entries: Sequence[Entry], by: Sequence[str] = (), metric: str = "score") -> list[Group]:
    """Put runs of one task and kind in one group if they agree in the settings `by`.

    By default, `by` is the algorithm and the settings that vary on one task. So an algorithm with a
    preset for each task has one label on all tasks.
    """
    check_keys(entries, by, "--by")
    names = dict(sorted(pair for x in entries for pair in x.parents.items()))
    for x in entries:
        x.parents = names  # So that one parent has one name, even for a run that had a loose copy.
    shared = [x for x in ("algo", "kind") if len({value(each, x) for each in entries}) > 1]
    keys, groups = _swept(entries), dict[tuple[str, str], Group]()
    for x in entries:
        chosen = (
            [*by, *["kind"] * ("kind" in shared)]
            if by
            else [*shared, *keys[_algorithm_and_kind(x)]]
        )
        label = words(x, chosen) or x.algorithm
        groups.setdefault((label, x.task), Group(label, x.task)).entries.append(x)
    varied = differing([x.settings for x in entries])
    for each in groups.values():
        own, mixed = each.entries[0].settings, differing([x.settings for x in each.entries])
        each.settings = {key: own[key] for key in varied if key in own and key not in mixed}
        each.count(metric)
    return sorted(groups.values(), key=lambda x: (x.task, x.label))


def _algorithm_and_kind(entry: Entry) -> tuple[str, str]:
    return entry.algorithm, entry.kind


def _swept(entries: Iterable[Entry]) -> dict[tuple[str, str], list[str]]:
    """For each algorithm and kind of run, the settings that vary between its runs on one task."""
    alike, keys = defaultdict(list), defaultdict(set)
    for x in entries:
        alike[_algorithm_and_kind(x), x.task].append(x.settings)
    for (name, _), settings in alike.items():
        keys[name].update(differing(settings))
    return {name: sorted(found) for name, found in keys.items()}


def differing(settings: Sequence[Mapping[str, object]]) -> list[str]:
    """The keys whose values are not all the same. A missing key is equal to null and to []."""
    values = defaultdict(list)
    for each in settings:
        for key, x in each.items():
            values[key].append(spelled(x))
    return [
        key
        for key, found in values.items()
        if len(set(found)) > 1 or (len(found) < len(settings) and found[0] not in ("null", "[]"))
    ]


def value(entry: Entry, key: str) -> str:
    """One setting of a run, as text. A digest of weights is shown with the name of its run."""
    own = dict(zip(_UNNAMED, (entry.algorithm, entry.kind, entry.name), strict=True))
    text = spelled(own[key] if key in own else entry.settings.get(key))
    return f"{entry.parents[text]}@{text}" if text in entry.parents else text


def words(entry: Entry, keys: Iterable[str]) -> str:
    """Write those settings of a run as a label, as in `PPO algo.lr=0.001`."""
    return " ".join(
        f"{key}=" * (key not in _UNNAMED) + value(entry, key) for key in dict.fromkeys(keys)
    )


def check_keys(entries: Sequence[Entry], keys: Sequence[str], option: str) -> None:
    known = {*_UNNAMED, *(key for x in entries for key in x.settings)}
    for key in keys:
        if key not in known:
            raise ConfigError(
                f"{option} {key} is no setting to tell runs apart. {suggest(key, known)}"
            )


def bundle(groups: Iterable[Group], attribute: str) -> dict[str, list[Group]]:
    """Collect the groups by one attribute, which is `task` or `label`."""
    found = defaultdict(list)
    for each in groups:
        found[getattr(each, attribute)].append(each)
    return dict(found)


def are_even(lengths: Sequence[float]) -> bool:
    return not lengths or min(lengths) >= _EVEN * max(lengths)


def cautions(groups: Sequence[Group]) -> Iterator[str]:
    counts = [len(x.counted) for x in groups if x.counted]
    if any(n < FEWEST_SEEDS for n in counts):
        yield f"A group with fewer than {FEWEST_SEEDS} seeds has no interval."
    if any(FEWEST_SEEDS <= n < ENOUGH_SEEDS for n in counts):
        yield f"With fewer than {ENOUGH_SEEDS} seeds, a bootstrap interval is too narrow."
    for task, own in bundle(groups, "task").items():
        if not are_even(steps := [x.steps for each in own for x in each.counted if x.steps]):
            yield f"The runs on {task} differ in length: {span(steps)} env steps."
    for each in groups:
        if keys := differing([x.settings for x in each.counted]):
            yield f"The runs of {each.title} differ in {_some(keys)}."
        if len({x.policy for x in each.counted}) < len(each.counted):
            yield f"{each.title} scores one policy more than once, which is not another seed."
        if cut := sum(x.cut_off for x in each.counted):
            yield f"{each.title} is scored on unfinished episodes: {cut:,} cut off."
    between = defaultdict(list)
    for label, own in bundle(groups, "label").items():
        keys = differing([x.settings for x in own])
        between[_some([x for x in keys if not x.startswith("env.")])].append(label)
    for names, labels in between.items():
        if names:
            yield f"For {_some(labels)}, these differ between tasks: {names}."


def _some(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)

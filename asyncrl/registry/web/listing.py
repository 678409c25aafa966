"""What the registry's list of runs knows of each run, and how the list is searched and sorted. The
database stores the result of `describe` for each run, and the home page makes a `Search`."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from asyncrl.errors import ConfigError, suggest
from asyncrl.registry import limited_yaml
from asyncrl.registry.web import searching
from asyncrl.runs import entries, modules
from asyncrl.runs.entries import Entry, LoadedRun, spelled
from asyncrl.runs.files import flatten
from asyncrl.runs.groups import Group, value
from asyncrl.runs.intervals import iqm
from asyncrl.runs.migrations import migrate_config
from asyncrl.runs.record import Record

FILTERS = "env", "algorithm", "kind", "status"

_LARGEST_CONFIG = 50_000

Reader = Callable[[Record, str], bytes]
"""Returns the content of a run's file, given the file's path."""


class Sort(NamedTuple):
    title: str
    sql: str
    key: Callable[[Group], str | int | tuple[int, float]]
    """Sorts groups of seeds as `sql` sorts single runs."""
    reverse: bool = False


def _by_score(sign: int) -> Callable[[Group], tuple[int, float]]:
    """Groups with episodes that were cut off come after the others, whatever their scores."""

    def key(group: Group) -> tuple[int, float]:
        if not group.counted:
            return 2, 0
        return any(x.cut_off for x in group.counted), sign * iqm(group.scores)

    return key


SORTS = {
    "newest": Sort("newest", "created DESC", lambda x: max(y.created for y in x.entries), True),
    "oldest": Sort("oldest", "created", lambda x: min(y.created for y in x.entries)),
    "highest": Sort("highest score", "score DESC", _by_score(-1)),
    "lowest": Sort("lowest score", "score NULLS LAST", _by_score(1)),
    "steps": Sort("most steps", "steps DESC", lambda x: max(y.steps or 0 for y in x.entries), True),
    "name": Sort("name", "name COLLATE NOCASE", lambda x: x.entries[0].name.lower()),
}


@dataclass
class Listed:
    entry: Entry
    group: str
    """The id of the run's group, which is the same for runs that differ only in their seeds."""
    notes: str
    """The run's notes. An evaluation also has the notes of its training run."""


@dataclass
class Search:
    q: str = ""
    env: str = ""
    algorithm: str = ""
    kind: str = ""
    status: str = ""
    sort: str = "newest"

    def __post_init__(self) -> None:
        if self.sort not in SORTS:
            raise ConfigError(f"Runs cannot be sorted by {self.sort}. {suggest(self.sort, SORTS)}")
        if len(self.q) > searching.LONGEST:
            raise ConfigError(f"A search may have {searching.LONGEST} characters. Shorten it.")

    @property
    def is_narrowed(self) -> bool:
        return any(getattr(self, key) for key in ("q", *FILTERS))

    def condition(self) -> tuple[str, list[str]]:
        """An SQL condition that needs every word to match, and the values of its placeholders."""
        given = {key: x for key in FILTERS if (x := getattr(self, key))}
        tests, values = [f"{key} = ?" for key in given], list(given.values())
        if self.q.strip():
            each, words = searching.condition(self.q)
            tests.append(f"id IN (SELECT id FROM details WHERE {each})")
            values += words
        return " AND ".join(tests) or "TRUE", values


class Indexed(NamedTuple):
    listed: Listed
    words: str
    """The text in which a word of a search may match anywhere."""
    settings: str
    """The settings, each of which matches only as a whole `key=value`."""


def describe(own: Record, trained: Record | None, read: Reader) -> Indexed:
    """Make what the database stores of a run. `trained` is the run that `own` evaluated."""
    code = {k: x.sha256 for k, x in own.artifacts.items() if k.startswith(f"{modules.FOLDER}/")}
    run, evaluated = _described(own, read), _described(trained, read) if trained else None
    x = entries.make(run, evaluated, code, own.id)
    x.task = own.env or ""
    x.settings = {key: spelled(each) for key, each in x.settings.items()}
    given = sorted(pair for pair in x.settings.items() if pair[1] != "null")
    group = hashlib.sha256(repr([own.kind, own.env, x.algorithm, given]).encode())
    notes = "\n".join(dict.fromkeys(each.notes for each in (own, trained) if each and each.notes))
    words = x.id, x.name, x.task, x.algorithm, own.library, notes, *own.versions
    settings = searching.settings_text(_spellings(x, flatten(run.config), trained or own))
    return Indexed(Listed(x, group.hexdigest()[:20], notes), "\n".join(words).casefold(), settings)


def _spellings(
    entry: Entry, config: dict[str, object], trained: Record
) -> list[tuple[str, object]]:
    """List a run's settings in every way that a reader may have typed or seen them."""
    found = [*config.items(), *entry.settings.items(), *searching.presets(config)]
    found += [("seed", entry.seed), ("algo", entry.algorithm), ("run.name", entry.name)]
    for key, digest in entry.settings.items():
        if digest in entry.parents:
            found += [(key, entry.parents[digest]), (key, value(entry, key))]
    command = trained.starts[0].command if trained.starts else []
    # A setting that the config has may have changed since that command, but a parent cannot.
    typed = searching.typed(command)
    return found + [(key, x) for key, x in typed if key not in config or key == "init_from"]


class _Summary(msgspec.Struct):
    cut_off: int | None = None
    lengths: list[int] = []


def _described(own: Record, read: Reader) -> LoadedRun:
    config, summary = {"unread_config": own.artifacts["config.yaml"].sha256[:16]}, _Summary()
    with contextlib.suppress(ValueError, LookupError, TypeError, OSError):  # Its row says so.
        found = limited_yaml.load(read(own, "config.yaml"), own.id, _LARGEST_CONFIG)
        config = migrate_config(found) if isinstance(found, dict) else config
    if own.input("evaluated") and own.outcome.cut_off is None:  # An earlier record does not say.
        with contextlib.suppress(msgspec.DecodeError, OSError):
            summary = msgspec.json.decode(read(own, "summary.json"), type=_Summary)
        outcome = msgspec.structs.replace(own.outcome, cut_off=summary.cut_off)
        own = msgspec.structs.replace(own, outcome=outcome)
    return LoadedRun(own, config, list(own.artifacts), summary.lengths)

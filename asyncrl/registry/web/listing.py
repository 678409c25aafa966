"""What a web registry's lists know of a run, and how they are searched, filtered and sorted."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncrl.errors import ConfigError, suggest
from asyncrl.registry import limited_yaml
from asyncrl.registry.web.ranking import Reader
from asyncrl.runs import entries, modules
from asyncrl.runs.entries import Described, Entry, spelled
from asyncrl.runs.groups import Group
from asyncrl.runs.intervals import iqm
from asyncrl.runs.migrations import migrate_config
from asyncrl.runs.record import Record

FILTERS = "env", "algorithm", "kind", "status"

_LARGEST_CONFIG = 50_000
_LONGEST_SEARCH = 200


class Sort(NamedTuple):
    title: str
    sql: str
    key: Callable[[Group], Any]
    """The same for groups of seeds."""
    reverse: bool = False


def _by_score(sign: int) -> Callable[[Group], Any]:
    return lambda x: (0, sign * iqm(x.scores)) if x.counted else (1, 0)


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
    """The same for runs that differ only in their seeds."""
    notes: str
    """An evaluation also has those of its training run."""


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
        if len(self.q) > _LONGEST_SEARCH:
            raise ConfigError(f"A search may have {_LONGEST_SEARCH} characters. Shorten this one.")

    def condition(self) -> tuple[str, list[str]]:
        """In SQL, with the values of its placeholders. Every word must match."""
        given = {key: x for key in FILTERS if (x := getattr(self, key))}
        tests, values = [f"{key} = ?" for key in given], list(given.values())
        if words := self.q.casefold().split():
            each = " AND ".join(["(instr(words, ?) OR instr(settings, ?))"] * len(words))
            tests.append(f"id IN (SELECT id FROM details WHERE {each})")
            values += [x for word in words for x in (word, _setting(*word.partition("=")[::2]))]
        return " AND ".join(tests) or "TRUE", values


def describe(own: Record, trained: Record | None, read: Reader) -> Listed:
    code = {k: x.sha256 for k, x in own.artifacts.items() if k.startswith(f"{modules.FOLDER}/")}
    evaluated = _described(trained, read) if trained else None
    entry = entries.make(_described(own, read), evaluated, code, own.id)
    entry.task = own.env or ""
    entry.settings = {key: spelled(x) for key, x in entry.settings.items()}
    given = sorted(x for x in entry.settings.items() if x[1] != "null")
    group = hashlib.sha256(repr([own.kind, own.env, entry.algorithm, given]).encode())
    notes = dict.fromkeys(x.notes for x in (own, trained) if x and x.notes)
    return Listed(entry, group.hexdigest()[:20], "\n".join(notes))


def searchable(own: Record, listed: Listed) -> tuple[str, str]:
    """The text that any part of matches, and the settings, which match as whole `key=value`."""
    x = listed.entry
    words = x.id, x.name, x.task, x.algorithm, own.library, listed.notes, *own.versions
    settings = x.settings | {"seed": spelled(x.seed), "algo": x.algorithm}
    return "\n".join(words).casefold(), "".join(_setting(*x) for x in settings.items()).casefold()


def _setting(key: str, value: str) -> str:
    """So that `lr=1e-3` finds `algo.lr=0.001`."""
    with contextlib.suppress(ValueError):
        value = str(float(value))
    return f".{key}={value}\n"


def _described(own: Record, read: Reader) -> Described:
    with contextlib.suppress(ValueError, LookupError, TypeError, OSError):
        config = limited_yaml.load(read(own, "config.yaml"), own.id, _LARGEST_CONFIG)
        if isinstance(config, dict):
            return Described(own, migrate_config(config))
    return Described(own, {"unread_config": own.artifacts["config.yaml"].sha256[:16]})

"""Whether a trial that is already in its folder is the one that a command now asks for."""

import ast
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from asyncrl import settings
from asyncrl.config.plan import Plan
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.runs import Run, artifacts, modules, tracking
from asyncrl.runs.files import flatten
from asyncrl.training.session import Session

FREE = "launcher", "slurm", "faults", "network", "checkpoint"
"""The settings that may change when a sweep goes on."""

ADVICE = "Give the same command as before, or choose another run.dir."

_ABSENT = "(not set)"


class Difference(NamedTuple):
    key: str
    old: object
    new: object


def settings_of(values: Mapping[str, object]) -> dict[str, object]:
    """The settings that identify a trial, by dotted key. Those of its machine are left out."""
    kept = flatten({key: x for key, x in values.items() if key not in FREE})
    placing = "run.dir", "actors.groups", "actors.spread"
    return {key: x for key, x in kept.items() if key not in placing}


def changed_settings(
    had: dict[str, object], wanted: dict[str, object], plan: Plan
) -> Iterator[Difference]:
    """Each dotted key whose values differ, or that only one side has.

    A stored run lacks the settings that are newer than it, so it counts as having their defaults.
    The path of `init_from` may differ, because the weights themselves are compared.
    """
    defaults = settings_of(settings.plain(Config(algo=plan.algorithm.Config())))
    had, wanted = defaults | had, defaults | wanted
    for key in had | wanted:
        old, new = had.get(key, _ABSENT), wanted.get(key, _ABSENT)
        if old != new and not (_names_weights(key) and had.get(key) and wanted.get(key)):
            yield Difference(key, old, new)


def _names_weights(key: str) -> bool:
    return key == "init_from" or (key.startswith("policies.") and key.endswith(".init_from"))


@dataclass
class EarlierTrials:
    """Checks the trials that an earlier command left, before any of them counts as a result."""

    keep_finished: bool = False
    """Whether finished trials count although the user's code has been edited since."""
    _code: dict[frozenset[str], dict[str, Path]] = field(default_factory=dict)

    def check(self, run: Run, session: Session, ignored: Collection[str] = ()) -> None:
        """Refuse a run that `session` would not give, apart from `ignored` groups of settings."""
        plan = session.plan
        changed = changed_settings(settings_of(run.config), settings_of(plan.values), plan)
        for key, old, new in changed:
            if (group := key.partition(".")[0]) not in ignored:
                raise ConfigError(
                    f"{run.dir} has other {group} settings than this trial: "
                    f"{key}={old} and not {new}. {ADVICE}"
                )
        _check_weights(run, session)
        # An unfinished trial goes on with the current code, as any resumed run does.
        if run.summary["status"] == "finished" and (edited := self._edited(run, session)):
            files = ", ".join(edited[:5]) + (", ..." if len(edited) > 5 else "")
            if not self.keep_finished:
                raise ConfigError(
                    f"{run.dir} finished with other code than you have now: {files} changed. Its "
                    f"copy is in {run.dir / modules.FOLDER}. Choose another run.dir, or add "
                    "--keep-finished if the edit leaves the finished trials' results as they are."
                )
            warnings.warn(f"Finished trials are kept, though {files} changed since.", stacklevel=1)

    def _edited(self, run: Run, session: Session) -> list[str]:
        """The modules and data files that were changed, added or removed."""
        values = session.plan.values
        named = frozenset(str(name) for _, name in modules.named_code(values))
        if named not in self._code:
            self._code[named] = modules.find(values)
        now, then = self._code[named] | session.data, modules.saved(run.dir)
        return sorted(
            name
            for name in now | then
            if not (name in now and name in then and _mean_the_same(now[name], then[name]))
        )


def _check_weights(run: Run, session: Session) -> None:
    recorded = {each.role: each.sha256 for each in run.head.inputs}
    for policy, origin in session.origins.items():
        own = f"policies.{policy}.init_from"
        key = own if flatten(session.plan.values).get(own) else "init_from"
        digest = artifacts.describe(origin.path).sha256
        # A checkpoint that was taken out of its run is no input, but the trial has a copy of it.
        has_copy = tracking.used_file(run.dir, digest).exists()
        if not (recorded[key] == digest if key in recorded else has_copy):
            raise ConfigError(
                f"{run.dir} started from other weights than {key} gives now, which are those of "
                f"{origin.path}. Give the checkpoint that it started from, of which "
                f"{run.dir / 'used'} has a copy, or choose another run.dir."
            )


def _mean_the_same(first: Path, second: Path) -> bool:
    """In Python files, comments and layout make no difference."""
    old, new = first.read_bytes(), second.read_bytes()
    if old == new or first.suffix != ".py":
        return old == new
    try:
        return ast.dump(ast.parse(old)) == ast.dump(ast.parse(new))
    except (SyntaxError, ValueError):
        return False

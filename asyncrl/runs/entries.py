"""Reduces a run to an `Entry`: the facts by which `asyncrl runs compare` and the web registry group
and rank runs. The caller reads the run, from a folder or from a registry."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from asyncrl.runs import parents
from asyncrl.runs.files import flatten
from asyncrl.runs.migrations import with_added_settings
from asyncrl.runs.parents import Parent
from asyncrl.runs.record import Head, Input

EXTERNAL_WINDOW = 100
"""How many of the last training episodes make the score of a run of a repository's code."""

_NOT_SETTINGS = ("run.", "slurm.", "checkpoint.", "replay.save", "actors.spread", "named.")


class LoadedRun(NamedTuple):
    """What the caller has read of a run."""

    head: Head
    config: dict[str, Any]
    files: Sequence[str] = ()
    """The paths of the run's artifacts."""
    lengths: Sequence[int] = ()
    """The length of each episode, if the run is an evaluation."""


@dataclass(eq=False, kw_only=True)
class Entry:
    place: str
    """The run's folder, or its id in a registry."""
    id: str
    name: str
    kind: str
    algorithm: str
    task: str
    created: str
    status: str
    steps: int | None
    score: float | None
    episodes: int | None
    """How many episodes the score is the mean of. For a training run, these are its last
    episodes."""
    settings: dict[str, Any]
    """The settings by dotted key, without seeds and without those that only say where it ran.

    Weights and recorded datasets that the run started from are given by digest, not by path.
    """
    seed: str | None
    policy: str
    """Identifies the trained policy: the seed of its training, or else the training run's id."""
    parents: dict[str, str] = field(default_factory=dict)
    """A readable name for each digest in `settings`."""
    stochastic: bool = False
    """Whether the run is an evaluation that sampled its actions."""
    cut_off: int = 0
    """How many episodes of an evaluation were stopped before they ended by themselves."""

    @property
    def source(self) -> str:
        return "evaluation" if self.kind in ("evaluation", "recording") else "training"


def make(run: LoadedRun, trained: LoadedRun | None, code: Mapping[str, str], place: str) -> Entry:
    """`trained` is the run that `run` evaluated. `code` has the hash of each saved module."""
    head, config = run.head, with_added_settings(flatten(run.config))
    seed = _seed(config)
    policy, episodes = seed or head.id, head.outcome.episodes
    found = _parents(run, trained)
    config |= {key: x.digest for key, x in found.items()}
    if code:
        config["code"] = hashlib.sha256(repr(sorted(code.items())).encode()).hexdigest()[:8]
    if used := head.input("evaluated"):
        policy = (trained and _seed(flatten(trained.config))) or used.id
        if not trained:
            config["evaluated"] = used.id
        elif trained.head.is_external:
            config = flatten(trained.config) | config
        if used.file or used.sha256:
            config["evaluated_steps"] = _checkpoint_label(
                used, head.outcome.env_steps, config, trained
            )
    elif head.kind != "evaluation":
        window = EXTERNAL_WINDOW if head.is_external else config.get("stop.window")
        episodes = min(window, episodes) if isinstance(window, int) and episodes else None
    external_name = f"{head.library} {config.get('name', '')}".strip()
    return Entry(
        place=place,
        id=head.id,
        name=head.name,
        kind=head.kind,
        algorithm=str(config.get("algo._target_", external_name)).removeprefix("asyncrl."),
        task=(head.env or "no env").partition(" (")[0],
        created=head.created,
        status=head.outcome.status,
        steps=head.outcome.env_steps,
        score=head.outcome.return_mean,
        episodes=episodes,
        settings={
            k: x for k, x in config.items() if not (_is_seed(k) or k.startswith(_NOT_SETTINGS))
        },
        seed=seed,
        policy=policy,
        parents={x.digest: x.name for x in found.values() if x.name},
        stochastic=bool(used) and config.get("eval.deterministic") is False,
        cut_off=_cut_off(run, config),
    )


def spelled(value: object) -> str:
    """Write a setting's value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def span(numbers: Iterable[int | None]) -> str:
    """Write the range of the numbers, as in `5` or `3 to 5`."""
    known = sorted({x for x in numbers if x is not None})
    return " to ".join(dict.fromkeys(f"{x:,}" for x in known[:1] + known[-1:]))


def basis(*entries: Entry) -> str:
    """Say what the scores of runs of one kind measure, as in `training, last 100 episodes`."""
    source, count = entries[0].source, span(x.episodes for x in entries)
    episodes = f"{'last ' * (source == 'training')}{count} episode{'s' * (count != '1')}"
    words = [source, episodes if count else "episodes not recorded"]
    if all(x.stochastic for x in entries):
        words[0] = f"stochastic {source}"
    elif any(x.stochastic for x in entries):
        words.append("some stochastic")
    if any(x.cut_off for x in entries):
        words.append(f"{span(x.cut_off for x in entries)} cut off")
    return ", ".join(words)


def _parents(run: LoadedRun, trained: LoadedRun | None) -> dict[str, Parent]:
    """An evaluation inherits its training run's parents, unless it gave a policy other weights."""
    settings, inherited = flatten(run.config), {}
    if trained:
        before, kept = flatten(trained.config), _parents(trained, None)
        inherited = {key: x for key, x in kept.items() if settings.get(key) == before.get(key)}
    own = {key: x for key, x in settings.items() if key not in inherited}
    return inherited | parents.find(run.head, own, run.files)


def _checkpoint_label(
    used: Input, steps: int | None, config: Mapping[str, object], trained: LoadedRun | None
) -> str | int | None:
    """Prefer a name such as `last` to a step count, since seeds may stop at different steps."""
    name = PurePosixPath(used.file or "").stem
    if name and not name.startswith("step-"):
        return name
    # An earlier record lacks `was_last`, and so does that of a file outside its run's folder.
    limit, end = config.get("stop.steps"), trained.head.outcome if trained else None
    met_its_limit = isinstance(limit, int) and steps is not None and steps >= limit
    is_at_the_end = end and (end.status, end.env_steps) == ("finished", steps)
    return "last" if used.was_last or met_its_limit or is_at_the_end else steps


def _cut_off(run: LoadedRun, config: Mapping[str, object]) -> int:
    if run.head.outcome.cut_off is not None:
        return run.head.outcome.cut_off
    return run.lengths.count(config.get("eval.max_steps"))  # Earlier evaluations do not say.


def _is_seed(key: str) -> bool:
    return key.rpartition(".")[2] == "seed"


def _seed(config: Mapping[str, object]) -> str | None:
    return ",".join(str(x) for key, x in config.items() if _is_seed(key) and x is not None) or None

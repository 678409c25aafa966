"""What a comparison needs to know of a run, whether that is in a folder or in a registry."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncrl.runs.files import flatten
from asyncrl.runs.migrations import with_added_settings
from asyncrl.runs.record import Head

EXTERNAL_WINDOW = 100
"""The training episodes in the score of a repository's code."""

_NOT_SETTINGS = ("run.", "slurm.", "checkpoint.", "replay.save", "actors.spread")


class Described(NamedTuple):
    head: Head
    config: dict[str, Any]


@dataclass(eq=False, kw_only=True)
class Entry:
    place: str
    """Its folder, or its id in a registry."""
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
    """Those that its mean return is over, which are the last ones of a training run."""
    settings: dict[str, Any]
    """By dotted key, without seeds and without those that only say where it ran."""
    seed: str | None
    policy: str
    """The seed of its policy's training, or else that run's id."""

    @property
    def source(self) -> str:
        return "evaluation" if self.kind in ("evaluation", "recording") else "training"


def make(run: Described, trained: Described | None, code: Mapping[str, str], place: str) -> Entry:
    """`trained` is the run that it evaluated. `code` has the hash of each file in its modules/."""
    head, config = run.head, with_added_settings(flatten(run.config))
    seed = _seed(config)
    policy, episodes = seed or head.id, head.outcome.episodes
    if code:
        config["code"] = hashlib.sha256(repr(sorted(code.items())).encode()).hexdigest()[:8]
    if used := head.input("evaluated"):
        policy = (trained and _seed(flatten(trained.config))) or used.id
        if not trained:
            config["evaluated"] = used.id
        elif trained.head.is_external:
            config = flatten(trained.config) | config
        if used.file:
            config["evaluated_steps"] = head.outcome.env_steps
    elif head.kind != "evaluation":
        window = EXTERNAL_WINDOW if head.is_external else config.get("stop.window")
        episodes = min(window, episodes) if isinstance(window, int) and episodes else None
    own = f"{head.library} {config.get('name', '')}".strip()
    return Entry(
        place=place,
        id=head.id,
        name=head.name,
        kind=head.kind,
        algorithm=str(config.get("algo._target_", own)).removeprefix("asyncrl."),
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
    )


def spelled(value: object) -> str:
    """As on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def span(numbers: Iterable[int | None]) -> str:
    """As in `5` or `3 to 5`."""
    known = sorted({x for x in numbers if x is not None})
    return " to ".join(dict.fromkeys(f"{x:,}" for x in known[:1] + known[-1:]))


def basis(*entries: Entry) -> str:
    """What the mean returns of runs of one kind are over, as in `training, last 100 episodes`."""
    source, count = entries[0].source, span(x.episodes for x in entries)
    if not count:
        return f"{source}, episodes not recorded"
    return f"{source}, {'last ' * (source == 'training')}{count} episode{'s' * (count != '1')}"


def _is_seed(key: str) -> bool:
    return key.rpartition(".")[2] == "seed"


def _seed(config: dict[str, Any]) -> str | None:
    return ",".join(str(x) for key, x in config.items() if _is_seed(key) and x is not None) or None

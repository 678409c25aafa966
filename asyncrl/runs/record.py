"""The types of run.json, a run's record: what the run is, what it came from and what it made. `Run`
reads the record, tracking.py writes it, and registries store the same record."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from asyncrl.errors import ConfigError
from asyncrl.runs.files import FORMAT, check_format, write_json

NAME = "run.json"

Id = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
Hash = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**62)]
Number = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Kind = Literal["training", "evaluation", "recording", "call", "script"]


class Artifact(Struct, frozen=True):
    sha256: Hash
    size: Count


class Input(Struct):
    """A run that this run depends on. `role` is `evaluated`, `rerun`, `resumed` or a setting."""

    id: Id
    role: str
    file: str | None = None
    """The path within that run of the file that was used. `sha256` is the hash that it had then."""
    sha256: Hash | None = None
    was_last: bool = False
    """Whether an evaluated checkpoint was then the last of a finished run."""


class Code(Struct):
    repository: str | None = None
    commit: str | None = None
    dirty: bool = False


class Start(Struct):
    """A run has one `Start` for each time that it was submitted, started or resumed."""

    time: str
    command: list[str]
    code: Code
    packages: dict[str, str]
    hardware: dict[str, str]


class Outcome(Struct):
    """The figures of summary.json. An evaluation has the steps and seconds of its training."""

    status: str = "running"
    return_mean: Number | None = None
    return_std: Number | None = None
    episodes: Count | None = None
    env_steps: Count | None = None
    seconds: Number | None = None
    cut_off: Count | None = None
    """How many episodes of an evaluation were stopped before they ended by themselves."""


class Head(Struct, kw_only=True):
    """The part of a record that a list of runs needs."""

    format: int = FORMAT
    id: Id
    kind: Kind
    name: str
    library: str
    env: str | None
    created: str
    outcome: Outcome = msgspec.field(default_factory=Outcome)
    inputs: list[Input] = []
    versions: list[str] = []
    """The names under which the run is published, each as `AGENT:VERSION`."""
    notes: str = ""

    @property
    def is_external(self) -> bool:
        """Whether the run executed a git repository's code, and not asyncrl's training."""
        return self.kind in ("call", "script")

    def input(self, role: str) -> Input | None:
        return next((each for each in self.inputs if each.role == role), None)


class Record(Head, kw_only=True):
    starts: list[Start] = []
    artifacts: dict[str, Artifact] = {}
    noted: str = ""
    """The time at which the notes were written, if that is known."""


H = TypeVar("H", bound=Head)


def read(folder: Path, kind: type[H]) -> H:
    path = folder / NAME
    try:
        record = msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} is damaged ({error}). Repair or remove it.") from None
    check_format({"format": record.format}, path)
    return record


def write(folder: Path, record: Record) -> None:
    write_json(folder / NAME, record)


def parse(content: object, where: object) -> Record:
    check_format(content, where)
    try:
        return msgspec.convert(content, Record)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{where} holds a run that cannot be read: {error}.") from None


_SHAPING = "kwargs", "max_steps", "wrappers", "pixels", "frame_skip"
"""The env settings that keep two scores on one env id from being comparable."""


def env_label(env: dict[str, Any], code: str | None = None) -> str:
    """Name an env's leaderboard. `code` is a hash of the user's code, if that makes the env."""
    changes = {key: env[key] for key in _SHAPING if env.get(key)}
    changes = changes.pop("kwargs", {}) | changes
    changes = {k: x for k, x in changes.items() if k not in ("num_threads", "batch_size")}
    if env.get("action_mask") is False:
        changes["action_mask"] = False
    each = [f"{key}={x}" for key, x in sorted(changes.items(), key=str)]
    words = " ".join(each + [f"code {code}"] * bool(code))
    return f"{env.get('id') or env.get('factory')}" + f" ({words})" * bool(words)

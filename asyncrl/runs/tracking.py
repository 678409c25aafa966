"""Keeps a run's record: from its first start, to the hashes of what it leaves."""

import contextlib
import datetime
import hashlib
import secrets
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from asyncrl.errors import ConfigError
from asyncrl.runs import artifacts, index, provenance, record
from asyncrl.runs.record import Code, H, Head, Input, Kind, Outcome, Record
from asyncrl.runs.run import Run, write_config, write_summary
from asyncrl.runs.secrets import scrub

_SHAPING = "kwargs", "max_steps", "wrappers", "pixels"
"""The env settings that make two scores of one env id unlike."""


class Label(NamedTuple):
    kind: Kind
    name: str
    env: str | None
    inputs: Sequence[Input] = ()
    library: str = "asyncrl"


def env_label(env: dict[str, Any]) -> str:
    """What its leaderboard is called."""
    changes = {key: env[key] for key in _SHAPING if env.get(key)}
    changes = changes.pop("kwargs", {}) | changes
    changes = {k: x for k, x in changes.items() if k not in ("num_threads", "batch_size")}
    words = " ".join(f"{key}={x}" for key, x in sorted(changes.items(), key=str))
    return f"{env.get('id') or env.get('factory')}" + f" ({words})" * bool(words)


def begin(folder: Path, label: Label, code: Code | None = None) -> None:
    """Add a start. A pulled or copied run goes on under an id of its own."""
    kind, name, env, inputs, library = label
    new = Record(
        id=secrets.token_hex(8),
        kind=kind,
        name=scrub(name),
        library=library,
        env=scrub(env),
        created=provenance.now(),
        inputs=list(inputs),
    )
    if (folder / record.NAME).exists() or (folder / "metrics.jsonl").exists():
        old = describe(folder, Record)
        original = index.find(old.id) or folder
        if pulled_id(folder) == old.id or not original.samefile(folder):
            new.inputs = [*old.inputs, Input(old.id, "resumed")]
        else:
            new.id, new.created, new.inputs, new.starts = (
                old.id,
                old.created,
                old.inputs,
                old.starts,
            )
    new.starts.append(provenance.start(code or provenance.working_copy(folder)))
    record.write(folder, new)
    index.add(folder, new.id)


def seal(folder: Path) -> None:
    with contextlib.suppress(OSError):  # A full disk has a message of its own.
        record.write(folder, hashed(folder))


def hashed(folder: Path) -> Record:
    """With its files as they are now."""
    found = describe(folder, Record)
    found.artifacts = artifacts.collect(folder)
    return found


def describe(folder: Path, kind: type[H]) -> H:
    """With its outcome as it is now."""
    try:
        found = record.read(folder, kind)
    except FileNotFoundError:
        found = _adopt(folder, kind)
    with contextlib.suppress(FileNotFoundError):
        try:
            content = (folder / "summary.json").read_bytes()
            found.outcome = msgspec.json.decode(content, type=Outcome)
        except msgspec.DecodeError as error:
            raise ConfigError(f"{folder}/summary.json cannot be read: {error}") from None
    return found


def is_external(run: Run) -> bool:
    """Whether it ran a repository's code."""
    return describe(run.dir, Head).kind in ("call", "script")


def heads(folders: Sequence[Path] | None = None) -> list[tuple[Head, Path]]:
    """Of those runs, or of all that this user has. Newest first."""
    found = []
    for folder in index.folders() if folders is None else folders:
        try:
            found.append((describe(folder, Head), folder))
        except (ConfigError, OSError) as error:
            if (folder / "config.yaml").exists():
                warnings.warn(f"{folder} is left out: {error}", stacklevel=1)
    return sorted(found, key=lambda pair: pair[0].created, reverse=True)


def as_input(folder: Path, role: str, file: Path | None = None) -> Input:
    index.add(folder, id := describe(folder, Head).id)
    if file is None:
        return Input(id, role)
    digest = artifacts.describe(file).sha256 if file.is_file() else None
    return Input(id, role, str(file.relative_to(folder)), digest)


def checkpoint_input(path: Path, role: str) -> list[Input]:
    """None for a file that has been taken out of its run."""
    path = path.absolute()
    in_run = path.parent.name == "checkpoints" and (path.parents[1] / "config.yaml").is_file()
    return [as_input(path.parents[1], role, path)] if in_run else []


def pulled_id(folder: Path) -> str | None:
    if not (folder / artifacts.PULLED).exists():
        return None
    return msgspec.json.decode((folder / artifacts.PULLED).read_bytes())["id"]


@contextlib.contextmanager
def side_run(label: Label, config: dict[str, Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A folder for an evaluation or a recording, and its summary to fill in."""
    with contextlib.ExitStack() as stack:
        try:
            (folder := index.home() / "runs" / secrets.token_hex(8)).mkdir(parents=True)
        except OSError as error:
            warnings.warn(f"This is not tracked: {error}. Set ASYNCRL_HOME.", stacklevel=1)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_config(folder, config)
        begin(folder, label)
        yield folder, stack.enter_context(summarising(folder, label.name))


@contextlib.contextmanager
def summarising(folder: Path, name: str) -> Iterator[dict[str, Any]]:
    """For a run that has no learner to write its summary."""
    summary: dict[str, Any] = {"name": name, "status": "running"}
    write_summary(folder, summary)
    try:
        yield summary
        summary["status"] = "finished"
    except BaseException as error:
        summary["status"] = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        raise
    finally:
        write_summary(folder, summary)
        seal(folder)


def _adopt(folder: Path, kind: type[H]) -> H:
    """A record for a run from before there were any. Nothing is written."""
    run = Run(folder)
    digest = hashlib.sha256(msgspec.json.encode([run.config, run.metrics[:1]])).hexdigest()
    made = datetime.datetime.fromtimestamp((folder / "config.yaml").stat().st_mtime, datetime.UTC)
    adopted = Record(
        id=digest[:16],
        kind="training",
        name=run.summary["name"] if (folder / "summary.json").exists() else folder.name,
        library="asyncrl",
        env=scrub(env_label(run.config.get("env", {}))),
        created=made.isoformat(),
    )
    return msgspec.convert(msgspec.to_builtins(adopted), kind)

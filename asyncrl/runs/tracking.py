"""Maintains a run's record, run.json. Whatever starts a run calls `begin`, and calls `seal` at the
end to add the hashes of its files. The other functions link a run to the runs that it uses."""

import contextlib
import hashlib
import secrets
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from asyncrl.runs import artifacts, index, provenance, record
from asyncrl.runs.files import replacing
from asyncrl.runs.folder import write_config, write_summary
from asyncrl.runs.record import Code, Input, Kind, Record
from asyncrl.runs.run import Run
from asyncrl.runs.secrets import scrub

_USED = "used"


class Label(NamedTuple):
    """What a new record says about its run."""

    kind: Kind
    name: str
    env: str | None
    inputs: Sequence[Input] = ()
    library: str = "asyncrl"


def begin(folder: Path, label: Label, code: Code | None = None) -> None:
    """Create the record, or add a start to it. A pulled or copied run goes on under a new id."""
    new = Record(
        id=secrets.token_hex(8),
        kind=label.kind,
        name=scrub(label.name),
        library=label.library,
        env=scrub(label.env),
        created=provenance.now(),
        inputs=list(label.inputs),
    )
    if (folder / record.NAME).exists() or (folder / "metrics.jsonl").exists():
        old = Run(folder).record
        original = index.find(old.id) or folder
        if Run(folder).pulled_id == old.id or not original.samefile(folder):
            new.inputs = [*old.inputs, Input(old.id, "resumed")]
        else:
            new.id, new.created = old.id, old.created
            new.inputs, new.starts = old.inputs, old.starts
    new.starts.append(provenance.start(code or provenance.working_copy(folder)))
    record.write(folder, new)
    index.add(folder, new.id)


def seal(folder: Path) -> None:
    with contextlib.suppress(OSError):  # A full disk has a message of its own.
        record.write(folder, hashed(folder))


def hashed(folder: Path) -> Record:
    """The run's record, with the hashes that its files have now."""
    found = Run(folder).record
    found.artifacts = artifacts.collect(folder)
    return found


def as_input(folder: Path, role: str, file: Path | None = None) -> Input:
    index.add(folder, id := Run(folder).id)
    if file is None:
        return Input(id, role)
    digest = artifacts.describe(file).sha256 if file.is_file() else None
    inner = str(file.relative_to(folder)) if file.parent.parent == folder else None
    return Input(id, role, inner, digest)


def keep_used(folder: Path, checkpoints: Sequence[Path]) -> None:
    """Copy the checkpoints that a run uses into it, since their own runs may delete them."""
    for path in dict.fromkeys(checkpoints):
        with contextlib.suppress(FileNotFoundError):  # A live run has just removed it.
            content = path.read_bytes()
            (folder / _USED).mkdir(exist_ok=True)
            with replacing(used_file(folder, hashlib.sha256(content).hexdigest())) as file:
                file.write(content)


def used_file(folder: Path, sha256: str | None) -> Path:
    return folder / _USED / f"{sha256}.pt"


def checkpoint_input(path: Path, role: str) -> list[Input]:
    """A list with the checkpoint's run as an input, or an empty list if it lies in no run."""
    path = path.absolute()
    in_run = path.parent.name == "checkpoints" and (path.parents[1] / "config.yaml").is_file()
    return [as_input(path.parents[1], role, path)] if in_run else []


@contextlib.contextmanager
def side_run(
    label: Label, config: Mapping[str, object]
) -> Iterator[tuple[Path, dict[str, object]]]:
    """Track an evaluation or a recording. Yield its new folder, and a summary to fill in."""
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
def summarising(folder: Path, name: str) -> Iterator[dict[str, object]]:
    """Yield a summary to fill in, and write it with the status that the block ends in."""
    summary: dict[str, object] = {"name": name, "status": "running"}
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

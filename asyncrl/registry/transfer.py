"""`asyncrl.publish` and `asyncrl.pull`, which the commands of those names also use. They move a
run, with all the runs that it depends on, between folders and registries."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import msgspec

from asyncrl.errors import ConfigError
from asyncrl.registry import limited_yaml, store
from asyncrl.registry.file_store import FileStore
from asyncrl.registry.repos.outputs import check_version
from asyncrl.runs import Run, artifacts, index, jobs, provenance, record, tracking
from asyncrl.runs.files import FORMAT, PathLike, absolute
from asyncrl.runs.folder import check_unused
from asyncrl.runs.record import Artifact, Head, Record
from asyncrl.runs.run import heads
from asyncrl.runs.secrets import scrub, secrets

_LARGEST_SEARCHED = 20 * 10**6


def publish(
    run: PathLike,
    /,
    to: PathLike,
    *,
    source: PathLike | None = None,
    version: str | None = None,
    notes: str = "",
    allow_missing: bool = False,
) -> str:
    """Send a run, its inputs and its evaluations to a YAML file or a URL, and give its id.

    `run` is a folder or an id; with `source`, an id in that file or registry. `version` is
    `AGENT:VERSION`, for `get_agent`. `allow_missing` leaves out inputs that cannot be found.
    """
    return send(run, to, source, version, notes, allow_missing)[0][-1].id


def send(
    run: PathLike,
    to: PathLike,
    source: PathLike | None,
    version: str | None,
    notes: str,
    allow_missing: bool,
) -> tuple[list[Record], list[str]]:
    """Do what `publish` does. Return the records, the run's own last, and the ids that changed."""
    target = open_store(to, create=True)
    origin = open_store(source) if source else _Folders(Run(run).dir)
    root = _get(origin, os.fspath(run) if source else Run(run).id)
    if version and root.kind in ("evaluation", "recording"):
        raise ConfigError(f"{run} holds no agent. Give the version to the run that it evaluated.")
    has_checkpoint = any(path.startswith("checkpoints/") for path in root.artifacts)
    if version and root.outcome.status != "finished" and not has_checkpoint:
        raise ConfigError(f"{run} holds no agent, because its status is {root.outcome.status}.")
    if version and not source and Run(run).head.is_external:
        check_version(Run(run), version)
    if notes:
        root.notes, root.noted = scrub(notes), provenance.now()
    root.versions = list(dict.fromkeys([*root.versions, *filter(None, [version])]))
    records, missing = _with_inputs(root, origin)
    for id in missing:
        if not (allow_missing or target.get(id)):
            raise ConfigError(
                f"{run} depends on the run {id}, which cannot be found. If it has moved, show "
                "where with: asyncrl runs list FOLDER. To go without it, add --allow-missing."
            )
    records[-1:-1] = _evaluations(records, origin)
    pulled = origin.pulled if isinstance(origin, _Folders) else set()
    if root.id in pulled and (notes or version or root.artifacts != Run(run).record.artifacts):
        _check_is_current(root, Run(run), target)
        pulled.discard(root.id)  # The user has changed this copy, so it is sent.
    news = [
        x if x is root and notes else _record_to_send(x, target, x.id in pulled) for x in records
    ]
    return records, target.add([each for each in news if each], origin)


def pull(id: str, /, source: PathLike, into: PathLike) -> Run:
    """Fetch a run from a YAML file or a registry's URL into a new folder. No code is run.

    The runs that it depends on go to `inputs/ID` within that folder.
    """
    origin, folder = open_store(source), absolute(into)
    check_unused(folder, "folder")
    records, missing = _with_inputs(_get(origin, id), origin)
    if missing:
        warnings.warn(f"{id} used {', '.join(missing)}, which {origin} lacks.", stacklevel=2)
    places = {each.id: Path(index.INPUTS, each.id) for each in records} | {records[-1].id: Path()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as temporary:
        for each in records:
            _download(each, origin, Path(temporary, "run", places[each.id]))
        if folder.exists():  # It may be the current folder, which a rename would take away.
            for path in Path(temporary, "run").iterdir():
                path.rename(folder / path.name)
        else:
            Path(temporary, "run").rename(folder)
    for each in records:
        index.add(folder / places[each.id], each.id)
    return Run(folder)


def open_store(place: PathLike, create: bool = False) -> store.Store:
    if (text := os.fspath(place)).startswith(("http://", "https://")):
        from asyncrl.registry.web.client import WebStore

        return WebStore(text)
    if not text.lower().endswith((".yaml", ".yml")) or "://" in text:
        raise ConfigError(
            f"{scrub(text)} is no registry. Give FILE.yaml, or a URL with http(s)://."
        )
    return FileStore(absolute(text), create)


class _Folders:
    """This user's run folders, read as if they were a registry. `first` is the run to send."""

    def __init__(self, first: Path) -> None:
        self._first, self._files = first, dict[Artifact, Path]()
        self._near = [first]
        self.pulled = set[str]()
        """The ids of the runs that `get` has returned and that were pulled from a registry."""

    def get(self, id: str) -> Record | None:
        found = (index.find(id, beside) for beside in self._near)
        folder = self._first if id == Run(self._first).id else next(filter(None, found), None)
        if folder is None:
            return None
        if Run(folder).summary["status"] == "running" and jobs.is_held(folder):
            raise ConfigError(f"{folder} is still being trained. Publish it once it has stopped.")
        own = tracking.hashed(folder)
        self._near.append(folder)
        if Run(folder).pulled_id == own.id:
            self.pulled.add(own.id)
        self._files |= {x: folder / path for path, x in own.artifacts.items()}
        small = [path for path, x in own.artifacts.items() if x.size <= _LARGEST_SEARCHED]
        for path in small if (hidden := secrets()) else ():
            content = (folder / path).read_bytes()
            for name in (name for name, x in hidden.items() if os.fsencode(x) in content):
                raise ConfigError(f"{folder / path} holds the secret in {name}. Take it out first.")
        return own

    def heads(self, limit: int) -> list[Head]:
        return [head for head, _ in heads()][:limit]

    def read(self, artifact: Artifact) -> Iterator[bytes]:
        return store.chunks_of(self._files[artifact])


def _check_is_current(own: Record, pulled: Run, target: store.Store) -> None:
    """Refuse to publish a pulled copy if the registry's files have changed since the pull."""
    theirs, known = target.get(own.id), [*own.artifacts.items(), *pulled.record.artifacts.items()]
    if theirs and theirs.starts == own.starts:
        for path, _ in sorted(theirs.artifacts.items() - known):
            raise ConfigError(
                f"{target} has got a new {path} for this run since {pulled.dir} was pulled, "
                "which publishing would undo. Pull it again, and add to that copy."
            )


def _record_to_send(own: Record, target: store.Store, is_pulled: bool) -> Record | None:
    """Leave out the record or its notes if sending them would undo a later publication."""
    if not (own.notes or is_pulled) or not (theirs := target.get(own.id)):
        return own
    has_its_training = theirs.starts[: len(own.starts)] == own.starts
    if is_pulled and has_its_training and theirs.artifacts != own.artifacts:
        return None
    if not theirs.notes or (own.notes != theirs.notes and "" < theirs.noted < own.noted):
        return own
    if not is_pulled and own.notes not in ("", theirs.notes):
        warnings.warn(
            f"{target} keeps its own notes on {own.id}, since this copy's are not known to be "
            "newer. To replace them, publish that run with --notes.",
            stacklevel=2,
        )
    return msgspec.structs.replace(own, notes="", noted="")


def _get(source: store.Source, id: str) -> Record:
    if not index.is_prefix(id):
        raise ConfigError(f"{id} is not a run's id, or its first six or more characters.")
    if not (found := source.get(id)):
        raise ConfigError(f"{source} has no run {id}. See: asyncrl runs list --from {source}")
    return found


def _with_inputs(root: Record, source: store.Source) -> tuple[list[Record], list[str]]:
    """List all the runs that `root` depends on and then `root`, and the ids that are missing."""
    records, missing, seen = [root], [], {root.id}
    for each in records:
        store.check(each)
        for id in dict.fromkeys(x.id for x in each.inputs if x.id not in seen):
            seen.add(id)
            if len(seen) > store.MOST_INPUTS:
                raise ConfigError(f"Run {root.id} depends on over {store.MOST_INPUTS:,} runs.")
            if found := source.get(id):
                records.append(found)
            else:
                missing.append(id)
    return records[::-1], missing


def _evaluations(records: list[Record], source: store.Store | _Folders) -> list[Record]:
    """The finished evaluations of the last record, except those that depend on other runs."""
    known, found, left = {x.id for x in records}, list[Record](), list[str]()
    for head in reversed(source.heads(sys.maxsize)):
        used, finished = head.input("evaluated"), head.outcome.status == "finished"
        own = head.kind == "evaluation" and used and used.id == records[-1].id
        if own and finished and head.id not in known:
            if {x.id for x in head.inputs} <= known:
                found.append(_get(source, head.id))
                known.add(head.id)
            else:
                left.append(head.id)
    if left:
        warnings.warn(
            f"These evaluations are not sent, since they used other runs too: {', '.join(left)}. "
            "To send one with those runs, publish it by its id.",
            stacklevel=2,
        )
    return found


def _download(own: Record, source: store.Source, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / artifacts.PULLED).write_bytes(msgspec.json.encode({"format": FORMAT, "id": own.id}))
    for path, artifact in own.artifacts.items():
        store.save(source.read(artifact), artifact, folder / path)
    config = (folder / "config.yaml").read_bytes()
    limited_yaml.load(config, f"The config.yaml of {own.id}", store.LARGEST_CONFIG)
    record.write(folder, own)

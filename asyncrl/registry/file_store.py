"""The registry that `publish` and `pull` use for a path such as runs.yaml. The YAML file holds the
records, and the folder runs.artifacts holds their files, named by hash."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import msgspec

from asyncrl.errors import ConfigError
from asyncrl.registry import limited_yaml, store
from asyncrl.runs import index, record
from asyncrl.runs.files import FORMAT, check_format, replacing
from asyncrl.runs.record import Artifact, Head, Record


class FileStore:
    def __init__(self, path: Path, create: bool = False) -> None:
        self._path, self._artifacts = path, path.with_suffix(".artifacts")
        if not (create or path.exists()):
            raise ConfigError(f"There is no file {path}.")
        self._records = self._load()

    def __str__(self) -> str:
        return str(self._path)

    def heads(self, limit: int, versioned: bool = False) -> list[Head]:
        found: list[Head] = [x for x in self._records.values() if x.versions or not versioned]
        return sorted(found, key=lambda head: head.created, reverse=True)[:limit]

    def get(self, id: str) -> Record | None:
        found = index.only([x for x in self._records if x.startswith(id)], id)
        return self._records[found] if found else None

    def read(self, artifact: Artifact) -> Iterator[bytes]:
        return store.chunks_of(self._artifacts / artifact.sha256)

    def add(self, records: Sequence[Record], source: store.Source) -> list[str]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._path.with_name(f".{self._path.name}.lock"), mode=0o666):
            old = self._load()
            owners = {version: x.id for x in old.values() for version in x.versions}
            changed = {x.id: x for x in store.changes(records, old.get, owners.get)}
            new = old | changed
            content = {"format": FORMAT, "runs": msgspec.to_builtins(list(new.values()))}
            if len(text := limited_yaml.dump(content)) > store.LARGEST_RECORDS:
                raise ConfigError(
                    f"{self._path} would pass its limit of {store.LARGEST_RECORDS / 1e6:g} MB. "
                    "Publish to another file, or to a web registry."
                )
            self._copy([x for x in records if x.artifacts == new[x.id].artifacts], source)
            if changed:
                with replacing(self._path) as file:
                    file.write(text)
            self._records = new
        return list(changed)

    def _copy(self, records: Sequence[Record], source: store.Source) -> None:
        if missing := store.lacking(records, self._artifacts):
            with tempfile.TemporaryDirectory(prefix=".", dir=self._path.parent) as staging:
                for artifact in missing:
                    store.save(source.read(artifact), artifact, Path(staging, artifact.sha256))
                self._artifacts.mkdir(exist_ok=True)
                for path in Path(staging).iterdir():
                    path.rename(self._artifacts / path.name)
            store.sync_folder(self._artifacts)

    def _load(self) -> dict[str, Record]:
        if not self._path.exists():
            return {}
        with self._path.open("rb") as file:
            text = file.read(store.LARGEST_RECORDS + 1)
        if (content := limited_yaml.load(text, self._path, store.LARGEST_RECORDS)) is None:
            return {}
        check_format(content, self._path)
        if not isinstance(content.get("runs"), list):
            raise ConfigError(f"{self._path} is not a registry: it has no list of runs.")
        return {x.id: x for x in (record.parse(each, self._path) for each in content["runs"])}

"""The web registry's storage, which its API and its pages use.

Artifacts are files named by hash. The SQLite table `records` holds what was published, and the
other tables are derived from it to rank, list and search runs.
"""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from asyncrl.errors import ConfigError
from asyncrl.registry import store
from asyncrl.registry.web import listing, ranking
from asyncrl.registry.web.listing import Listed, Search
from asyncrl.runs import index
from asyncrl.runs.files import check_format
from asyncrl.runs.record import Artifact, Head, Record

FORMAT = 4
"""An earlier format has the same records, from which the derived tables are made again."""

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS runs (
    id TEXT PRIMARY KEY, created TEXT NOT NULL, env TEXT,
    subject TEXT NOT NULL,  -- The run whose policy it scores, which may be itself.
    score REAL,             -- Null unless it may stand on a leaderboard.
    head BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS records (id TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS versions (version TEXT PRIMARY KEY, id TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS inputs (input TEXT, id TEXT, PRIMARY KEY (input, id));
CREATE TABLE IF NOT EXISTS listing (
    id TEXT PRIMARY KEY, group_id TEXT, created TEXT, name TEXT, env TEXT, algorithm TEXT,
    kind TEXT, status TEXT, score REAL, steps INTEGER
);
CREATE TABLE IF NOT EXISTS details (id TEXT PRIMARY KEY, words TEXT, settings TEXT, listed BLOB);
-- Each group that a run has ever been in, since links name groups.
CREATE TABLE IF NOT EXISTS memberships (group_id TEXT, id TEXT, PRIMARY KEY (group_id, id));
CREATE INDEX IF NOT EXISTS by_group ON listing (group_id);
CREATE INDEX IF NOT EXISTS by_algorithm ON listing (algorithm, env, kind, group_id, created);
CREATE INDEX IF NOT EXISTS by_time ON runs (created, id);
CREATE INDEX IF NOT EXISTS by_env ON runs (env, subject, created, score, id);
CREATE INDEX IF NOT EXISTS by_subject ON runs (subject);
"""

# One row for each trained run: its latest evaluation, or else its training return.
# `id = subject` holds for the training run itself, which therefore sorts last.
_LEADERBOARD = """
SELECT head FROM runs JOIN (
    SELECT id, score, row_number() OVER (
        PARTITION BY subject ORDER BY id = subject, created DESC
    ) AS place FROM runs WHERE env = ? AND score IS NOT NULL
) AS ranked USING (id) WHERE place = 1 ORDER BY ranked.score DESC, id LIMIT ? OFFSET ?
"""


class Database:
    """A change is on the disk by the time that the method which makes it returns."""

    def __init__(self, folder: Path) -> None:
        self._path, self._artifacts = folder / "registry.sqlite", folder / "artifacts"
        self._artifacts.mkdir(parents=True, exist_ok=True)
        try:
            with self._connection() as db:
                (found,) = db.execute("PRAGMA user_version").fetchone()
                check_format({"format": found}, self._path, FORMAT)
                db.executescript(_SCHEMA)
                if found < FORMAT:
                    db.execute("BEGIN IMMEDIATE")
                    db.execute("REPLACE INTO memberships SELECT group_id, id FROM listing")
                    for (subject,) in db.execute("SELECT DISTINCT subject FROM runs").fetchall():
                        self._index(db, subject)
                    db.execute(f"PRAGMA user_version = {FORMAT}")
                    db.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise ConfigError(f"{self._path} cannot be opened: {error}.") from None

    def remove_partial_uploads(self) -> None:
        for path in self._artifacts.glob(".*.partial"):
            path.unlink()

    def path(self, sha256: str) -> Path:
        return self._artifacts / sha256

    def content(self, record: Record, name: str, limit: int = store.LARGEST_RECORDS) -> bytes:
        """Read a run's file. The result is empty if there is none, or it is larger than `limit`."""
        artifact = record.artifacts.get(name)
        fits = artifact and artifact.size <= limit
        return self.path(artifact.sha256).read_bytes() if artifact and fits else b""

    def get(self, id: str) -> Record | None:
        query = "SELECT id, record FROM records WHERE id BETWEEN ? AND ? LIMIT 2"
        # Ids are hexadecimal, so "g" sorts after every id that has this prefix.
        found = dict(self._rows(query, id, f"{id}g")) if index.is_prefix(id) else {}
        only = index.only(list(found), id)
        return msgspec.json.decode(found[only], type=Record) if only else None

    def heads(self, limit: int, offset: int = 0, versioned: bool = False) -> list[Head]:
        where = "WHERE id IN (SELECT id FROM versions)" * versioned
        query = f"SELECT head FROM runs {where} ORDER BY created DESC, id DESC LIMIT ? OFFSET ?"
        return self._heads(query, limit, offset)

    def runs_with_input(self, id: str, limit: int) -> list[Head]:
        query = "SELECT head FROM runs JOIN inputs USING (id) WHERE input = ? ORDER BY created DESC"
        return self._heads(f"{query} LIMIT ?", id, limit)

    def leaderboard(self, env: str, limit: int, offset: int = 0) -> list[Head]:
        return self._heads(_LEADERBOARD, env, limit, offset)

    def envs(self) -> dict[str, int]:
        """The number of rows on each env's leaderboard."""
        query = "SELECT env, count(DISTINCT subject) FROM runs WHERE env NOT NULL"
        return dict(self._rows(f"{query} AND score NOT NULL GROUP BY env"))

    def search(self, search: Search, limit: int, offset: int = 0) -> list[Listed]:
        where, values = search.condition()
        order = f"ORDER BY {listing.SORTS[search.sort].sql}, id LIMIT ? OFFSET ?"
        found = self._rows(f"SELECT id FROM listing WHERE {where} {order}", *values, limit, offset)
        return self.listed([id for (id,) in found])

    def count(self, search: Search, grouped: bool = False) -> int:
        where, values = search.condition()
        counted = "DISTINCT group_id" if grouped else "*"
        return self._rows(f"SELECT count({counted}) FROM listing WHERE {where}", *values)[0][0]

    def search_groups(self, search: Search) -> list[Listed]:
        """All the runs of each group that has a match."""
        where, values = search.condition()
        groups = f"SELECT group_id FROM listing WHERE {where}"
        return self._listed(f"SELECT id FROM listing WHERE group_id IN ({groups})", *values)

    def listed(self, ids: Sequence[str]) -> list[Listed]:
        """The runs with those ids, in that order. Unknown ids are left out."""
        found = {x.entry.id: x for x in self._listed(", ".join("?" * len(ids)), *ids)}
        return [found[id] for id in ids if id in found]

    def members(self, group: str, limit: int) -> list[str]:
        query = "SELECT id FROM listing WHERE group_id = ? ORDER BY created LIMIT ?"
        return [id for (id,) in self._rows(query, group, limit)]

    def past_and_present_members(self, group: str, limit: int) -> list[str]:
        """The ids of all runs that were ever in a group, with its present members first."""
        query = "SELECT id FROM memberships JOIN listing USING (id) WHERE memberships.group_id = ?1"
        order = "ORDER BY listing.group_id != ?1, created LIMIT ?2"
        return [id for (id,) in self._rows(f"{query} {order}", group, limit)]

    def relatives(self, algorithm: str, env: str, kind: str, limit: int) -> list[Listed]:
        """One run from each of the latest groups with that algorithm, env and kind."""
        query = "SELECT min(id) FROM listing WHERE algorithm = ? AND env = ? AND kind = ?"
        latest = "GROUP BY group_id ORDER BY max(created) DESC LIMIT ?"
        return self._listed(f"{query} {latest}", algorithm, env, kind, limit)

    def choices(self) -> dict[str, list[str]]:
        """The values that each filter can have."""
        query = "SELECT DISTINCT {0} FROM listing WHERE {0} != '' ORDER BY {0}"
        return {key: [x for (x,) in self._rows(query.format(key))] for key in listing.FILTERS}

    def missing(self, records: Sequence[Record]) -> set[Artifact]:
        """The artifacts to upload before `add`. This refuses the same records that `add` would."""
        with self._connection() as db:
            return store.lacking(self._changes(db, records), self._artifacts)

    def add(self, records: Sequence[Record]) -> list[str]:
        with self._connection() as db:
            db.execute("BEGIN IMMEDIATE")
            changes = self._changes(db, records)
            for artifact in store.lacking(changes, self._artifacts):
                raise ConfigError(f"The artifact {artifact.sha256} has not been uploaded.")
            for record in changes:
                used = record.input("evaluated")
                content = msgspec.json.encode(record)
                head = msgspec.json.encode(msgspec.json.decode(content, type=Head))
                row = record.id, record.created, record.env, (used or record).id, None, head
                db.execute("REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?)", row)
                db.execute("REPLACE INTO records VALUES (?, ?)", (record.id, content))
                for version in record.versions:
                    db.execute("REPLACE INTO versions VALUES (?, ?)", (version, record.id))
                for each in record.inputs:
                    db.execute("REPLACE INTO inputs VALUES (?, ?)", (each.id, record.id))
            for subject in {(record.input("evaluated") or record).id for record in changes}:
                self._index(db, subject)
            db.execute("COMMIT")
        return [record.id for record in changes]

    def _index(self, db: sqlite3.Connection, subject: str) -> None:
        """Rank and list a trained run and its evaluations."""
        query = "SELECT id, record FROM records JOIN runs USING (id) WHERE subject = ?"
        found = {id: msgspec.json.decode(x, type=Record) for id, x in db.execute(query, [subject])}
        indexed = {
            id: listing.describe(
                record, found.get(subject) if id != subject else None, self.content
            )
            for id, record in found.items()
        }
        scores = ranking.scores(found, {id: x.listed.entry for id, x in indexed.items()}, subject)
        for id, (listed, words, settings) in indexed.items():
            db.execute("UPDATE runs SET score = ? WHERE id = ?", (scores[id], id))
            x = listed.entry
            score = None if x.cut_off else x.score  # So that it sorts last.
            row = x.created, x.name, found[id].env, x.algorithm, x.kind, x.status, score, x.steps
            db.execute(f"REPLACE INTO listing VALUES (?{', ?' * 9})", (id, listed.group, *row))
            db.execute("REPLACE INTO memberships VALUES (?, ?)", (listed.group, id))
            details = words, settings, msgspec.json.encode(listed)
            db.execute("REPLACE INTO details VALUES (?, ?, ?, ?)", (id, *details))

    def _changes(self, db: sqlite3.Connection, records: Sequence[Record]) -> list[Record]:
        def stored(id: str) -> Record | None:
            row = db.execute("SELECT record FROM records WHERE id = ?", [id]).fetchone()
            return row and msgspec.json.decode(row[0], type=Record)

        owners = dict(db.execute("SELECT version, id FROM versions"))
        return store.changes(records, stored, owners.get)

    def _heads(self, query: str, *values: object) -> list[Head]:
        return [msgspec.json.decode(head, type=Head) for (head,) in self._rows(query, *values)]

    def _listed(self, ids: str, *values: object) -> list[Listed]:
        """`ids` is SQL that gives ids: a query, or a list of placeholders."""
        found = self._rows(f"SELECT listed FROM details WHERE id IN ({ids})", *values)
        return [msgspec.json.decode(x, type=Listed) for (x,) in found]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._connection() as db:
            return db.execute(query, values).fetchall()

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with contextlib.closing(sqlite3.connect(self._path, 60, isolation_level=None)) as db:
            db.execute("PRAGMA synchronous = FULL")
            yield db

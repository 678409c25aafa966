"""Training appends a JSON object to metrics.jsonl for each report, and displays follow the file."""

import math
from pathlib import Path
from typing import Any

import msgspec

from asyncrl.errors import ConfigError, writing
from asyncrl.runs.files import replacing

Row = dict[str, Any]

CONVERSATIONS = "conversations.jsonl"
"""The file of a language model's sample conversations, which has the same form."""


class MetricsFile:
    def __init__(self, folder: Path, name: str = "metrics.jsonl") -> None:
        self._path = folder / name
        self._read = 0

    def append(self, row: Row) -> None:
        """A NaN is written as null, which any JSON reader accepts."""
        with writing(self._path), self._path.open("ab") as file:
            file.write(msgspec.json.encode(row) + b"\n")

    def read_new(self) -> list[Row]:
        """Return the rows added since the last call, except a line that is still being written."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._read)
            lines = file.read().rpartition(b"\n")[0]
        self._read += len(lines) + bool(lines)
        try:
            return msgspec.json.Decoder(dict).decode_lines(lines)
        except msgspec.DecodeError as error:
            raise ConfigError(f"{self._path} is damaged ({error}). Repair or remove it.") from None

    def rewind(self, env_steps: int) -> list[Row]:
        """Cut the file back to the checkpoint that a run resumes from, and return the kept rows.

        An evaluation of earlier weights will not be made again, so it stays even if it ended later.
        """
        every = self.read_new()
        rows = [row for row in every if row["env_steps"] <= env_steps]
        for late in every[len(rows) :]:
            if rows and late.get("eval/env_steps", math.inf) <= env_steps:
                progress = {name: x for name, x in rows[-1].items() if "/" not in name}
                rows.append(progress | {k: x for k, x in late.items() if k.startswith("eval/")})
        with replacing(self._path) as file:
            self._read = file.write(msgspec.json.Encoder().encode_lines(rows))
        return rows

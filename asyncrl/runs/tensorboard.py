"""TensorBoard's view of metrics.jsonl."""

import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from asyncrl.runs.metrics import Row


class TensorBoardWriter:
    def __init__(self, folder: Path, env_steps: int) -> None:
        """Points after `env_steps`, from before a resume, are hidden."""
        self._writer = EventFileWriter(str(folder / "tensorboard"), flush_secs=5)
        start = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=env_steps + 1, session_log=start))

    def add(self, row: Row) -> None:
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in row.items()
            if value is not None and name != "env_steps"
        ]
        summary = Summary(value=values)
        self._writer.add_event(Event(wall_time=time.time(), step=row["env_steps"], summary=summary))

    def close(self) -> None:
        self._writer.close()

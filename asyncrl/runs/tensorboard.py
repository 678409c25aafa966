"""Writes each row of metrics to a TensorBoard event file too, while a run trains."""

import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from asyncrl.errors import writing
from asyncrl.runs.metrics import Row


class TensorBoardWriter:
    def __init__(self, folder: Path, env_steps: int) -> None:
        """TensorBoard is told to hide the points after `env_steps` that a resume has undone."""
        self._folder = folder / "tensorboard"
        # Not EventFileWriter, whose thread prints a traceback when a write fails.
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            path = self._folder / f"events.out.tfevents.{time.time():.6f}"
            self._writer = RecordWriter(path.open("ab"))
        self._write(file_version="brain.Event:2")
        self._write(step=env_steps + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, row: Row) -> None:
        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in row.items()
            if value is not None and name != "env_steps"
        ]
        self._write(step=row["env_steps"], summary=Summary(value=values))

    def add_conversation(self, row: Row) -> None:
        """Write it as a block of code, because TensorBoard reads other text as Markdown."""
        turns = [f"{x['role']}: {x['content']}{x.get('tool_calls') or ''}" for x in row["messages"]]
        lines = "\n".join([f"reward: {row['reward']:g}", *turns]).splitlines()
        text = make_tensor_proto("\n".join(f"    {line}" for line in lines))
        kind = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        value = Summary.Value(tag=f"conversation/{row['rank']}", tensor=text, metadata=kind)
        self._write(step=row["env_steps"], summary=Summary(value=[value]))

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()

    def _write(self, **fields: object) -> None:
        with writing(self._folder):
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()

"""A launcher's side of being watched: it notices requests, asks its parts, and writes answers.

It has threads of its own, so neither a slow file system nor a blocked part holds up the other
work of a launcher. While nobody watches, all that it does is to list one folder now and then.
"""

import contextlib
import itertools
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from time import perf_counter

import msgspec
import psutil

from asyncrl.launch import readings
from asyncrl.launch.probe import Question, Reply
from asyncrl.launch.readings import Figures, Reading, Request, Roll, Usage, Window

_OFFSET_SECONDS = 30.0
"""How long one comparison of this machine's clock with the file system's is used."""
_MEMORY_SHARE = 0.05
"""Measuring memory walks through a process's pages, so it gets only this share of the time."""


class Responder:
    def __init__(
        self, pids: Callable[[], Mapping[str, int | None]], ask: Callable[[Question], None]
    ) -> None:
        """`pids` gives each part's process, if it has one yet. `ask` puts a question to every
        part, and the launcher passes the replies to `hear`. Both are called from other threads."""
        self._pids, self._ask = pids, ask
        self._id, self._host = uuid.uuid4().hex, socket.gethostname()
        self._numbers = itertools.count()
        self._replies: dict[int, dict[str, Reply]] = {}
        """The latest reply of each part to each question that is open."""
        self._heard = threading.Condition()
        self._offset = self._offset_due = self._memory_due = 0.0
        self._memory: dict[int | None, int] = {}

    def hear(self, part: str, reply: Reply) -> None:
        with self._heard:
            if reply.number in self._replies:
                self._replies[reply.number][part] = reply
                self._heard.notify_all()

    @contextlib.contextmanager
    def serving(self, folder: Path | None, parts: Iterable[str]) -> Iterator[None]:
        """Answer the requests in `folder`. A job that has none cannot be watched."""
        if not folder:
            yield
            return
        roll, closed = folder / f"{self._id}.roll", threading.Event()
        with contextlib.suppress(OSError):  # The job may have ended as this machine came to it.
            folder.mkdir(exist_ok=True)
            readings.write(roll, Roll(self._host, list(parts)))
        thread = threading.Thread(target=self._look, args=(roll, closed), daemon=True)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            thread.join(readings.LOOK_SECONDS)
            with contextlib.suppress(OSError):
                roll.unlink()

    def _look(self, roll: Path, closed: threading.Event) -> None:
        seen: set[Path] = set()
        while not closed.wait(readings.LOOK_SECONDS):
            with contextlib.suppress(OSError):
                before, seen = seen, {x for x in roll.parent.iterdir() if x.suffix == ".request"}
                for path in seen - before:
                    threading.Thread(target=self._answer, args=(path, roll), daemon=True).start()

    def _answer(self, path: Path, roll: Path) -> None:
        with contextlib.suppress(OSError):  # The watcher has left, or the job has ended.
            trace = msgspec.msgpack.decode(path.read_bytes(), type=Request).trace
            if perf_counter() > self._offset_due:
                self._offset = readings.clock_offset(roll)
                self._offset_due = perf_counter() + _OFFSET_SECONDS
            offset = self._offset
            if trace:
                trace = Window(trace.start - offset, trace.end - offset, trace.most_spans)
            answer = self._read_parts(trace)
            for reading in answer:
                _shift(reading, offset)
            if path.exists():
                readings.write(path.with_name(f"{path.stem}-{self._id}.answer"), answer)

    def _read_parts(self, trace: Window | None) -> readings.Answer:
        number, pids = next(self._numbers), self._pids()
        replies = self._replies[number] = {}
        self._ask(Question(number, trace))
        deadline = max(perf_counter(), trace.end if trace else 0) + readings.PATIENCE
        usages = {} if trace else self._usages(pids)
        found = {x: Reading(x, self._host, _state_of(pid), pid) for x, pid in pids.items()}
        expected = [name for name, reading in found.items() if reading.state == "silent"]

        def all_have_replied() -> bool:
            return all(name in replies and replies[name].figures for name in expected)

        with self._heard:
            self._heard.wait_for(all_have_replied, deadline - perf_counter())
            del self._replies[number]
        for name, reading in found.items():
            reading.usage, reply = usages.get(name), replies.get(name)
            if reply and reply.figures:
                reading.state = "running"
                reading.figures = msgspec.msgpack.decode(reply.figures, type=Figures)
            elif reply:
                reading.state, reading.place = "blocked", reply.place
        return list(found.values())

    def _usages(self, pids: Mapping[str, int | None]) -> dict[str, Usage]:
        groups, usages = _processes_of(set(pids.values())), {}
        for name, pid in pids.items():
            with contextlib.suppress(psutil.Error, KeyError):
                # User and system time, and the same for children that have ended.
                usages[name] = Usage(
                    perf_counter(), sum(sum(x.cpu_times()[:4]) for x in groups[pid])
                )
        if (began := perf_counter()) > self._memory_due or groups.keys() - self._memory.keys():
            for pid, processes in groups.items():
                with contextlib.suppress(psutil.Error, AttributeError):  # Only Linux has `pss`.
                    self._memory[pid] = sum(x.memory_full_info().pss for x in processes)
            self._memory_due = began + (perf_counter() - began) / _MEMORY_SHARE
        for name, usage in usages.items():
            usage.memory_bytes = self._memory.get(pids[name])
        return usages


def _state_of(pid: int | None) -> readings.State:
    """The state of a part from which nothing has been heard."""
    if pid is None:
        return "starting"
    try:
        return "stopped" if psutil.Process(pid).status() == psutil.STATUS_STOPPED else "silent"
    except psutil.NoSuchProcess:
        return "dead"


def _processes_of(pids: set[int | None]) -> dict[int | None, list[psutil.Process]]:
    """Each part leads a process group, which also has the processes that the part has started.

    Parts that run in the launcher itself have the launcher's process and its descendants.
    """
    if os.getpid() in pids:
        return {os.getpid(): [psutil.Process(), *psutil.Process().children(recursive=True)]}
    groups: dict[int | None, list[psutil.Process]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if (leader := os.getpgid(pid)) in pids:
                groups.setdefault(leader, []).append(psutil.Process(pid))
    return groups


def _shift(reading: Reading, offset: float) -> None:
    """Turn the times of this machine into those of the file system."""
    if reading.usage:
        reading.usage.time += offset
    if reading.figures:
        reading.figures.time += offset
        for span in reading.figures.spans:
            span.began += offset
            span.ended += offset

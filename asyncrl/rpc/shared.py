"""Memory that the processes of one machine share, and that other machines copy in chunks.

It is a file with no name, so /dev/shm's size does not limit it, and it goes with the last process
that has it, however that process ends. On Linux, another process opens it through /proc.
"""

import asyncio
import contextlib
import mmap
import os
import tempfile
import uuid
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from asyncrl.errors import Unavailable
from asyncrl.rpc.codec import Buffer, lend, record
from asyncrl.rpc.tasks import together

CAN_SHARE = hasattr(os, "memfd_create")
"""Where this is false, as on macOS, each process makes a copy of its own."""

_CHUNK_BYTES = 4 << 20
_CHUNKS_IN_FLIGHT = 4
_NOT_THERE = FileNotFoundError, PermissionError, ProcessLookupError

ReadChunk = Callable[[str, int], Awaitable[np.ndarray | None]]
"""A remote method that gives what `read_chunk` does in the process that has the file."""

_held = weakref.WeakValueDictionary[str, "SharedFile"]()
_copying: dict[str, asyncio.Task["SharedFile"]] = {}


class Gone(Unavailable):
    """The process that sent a file's name no longer has the file."""


@record
@dataclass(eq=False)
class SharedFile:
    """Only its name travels over RPC. The receiver calls `here` or `copied` to get the bytes."""

    key: str
    """It is the same for all copies of the file."""
    size: int
    path: str
    fd: int = field(init=False, default=-1)

    @classmethod
    def create(cls, size: int, key: str | None = None) -> "SharedFile":
        key = key or uuid.uuid4().hex
        if CAN_SHARE:
            fd = os.memfd_create(f"asyncrl-{key}")
        else:
            with tempfile.TemporaryFile() as file:
                fd = os.dup(file.fileno())
        created = cls._of(fd, key, size)
        os.ftruncate(fd, size)
        return created

    @classmethod
    def _of(cls, fd: int, key: str, size: int) -> "SharedFile":
        # In a container, /proc may know this process by another number than `os.getpid` gives.
        path = f"/proc/{Path('/proc/self').readlink()}/fd/{fd}" if CAN_SHARE else ""
        file = cls(key, size, path)
        file.fd = fd
        weakref.finalize(file, os.close, fd)
        return file

    def offer(self) -> "SharedFile":
        """Let `read_chunk` and `here` find the file, for as long as this object lives."""
        _held[self.key] = self
        return self

    def write(self, offset: int, content: Buffer) -> None:
        rest = memoryview(content)
        while rest:  # One call writes at most 2 GiB.
            written = os.pwrite(self.fd, rest, offset)
            rest, offset = rest[written:], offset + written

    def map(self, access: int) -> mmap.mmap:
        """With `mmap.ACCESS_COPY`, what is written to the map is seen by nobody else."""
        return mmap.mmap(self.fd, self.size, access=access)

    def here(self) -> "SharedFile | None":
        """The file itself, if this process or another on this machine still has it."""
        if held := _held.get(self.key):
            return held
        with contextlib.suppress(*_NOT_THERE):
            if self.is_at_its_path():
                fd = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
                file = self._of(fd, self.key, self.size)
                # The path may have become another file's since the look before.
                return file.offer() if file.is_at_its_path() else None
        return None

    def is_at_its_path(self) -> bool:
        with contextlib.suppress(*_NOT_THERE):
            return bool(self.path) and self.key in Path(self.path).readlink().name
        return False

    async def copied(self, read: ReadChunk) -> "SharedFile":
        """This process's copy of the file. However many tasks ask, the bytes come only once."""
        if held := _held.get(self.key):
            return held
        if self.key not in _copying:
            _copying[self.key] = task = asyncio.create_task(self._copy(read))
            task.add_done_callback(lambda _: _copying.pop(self.key))
        return await asyncio.shield(_copying[self.key])

    async def _copy(self, read: ReadChunk) -> "SharedFile":
        copy, offsets = self.create(self.size, self.key), iter(range(0, self.size, _CHUNK_BYTES))

        async def fetch() -> None:
            for offset in offsets:
                if (chunk := await read(self.key, offset)) is None:
                    raise Gone("A shared file went away while it was being copied.")
                copy.write(offset, chunk)

        await together(*(fetch() for _ in range(_CHUNKS_IN_FLIGHT)))
        return copy.offer()


def read_chunk(key: str, offset: int) -> object:
    """One chunk of a file that this process offers, ready to send, or None if the file has gone."""
    if not (file := _held.get(key)):
        return None
    chunk = np.empty(min(_CHUNK_BYTES, file.size - offset), np.uint8)
    os.preadv(file.fd, [chunk.data], offset)
    return lend(chunk)

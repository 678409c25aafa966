"""Carries what a child process prints to its log file and to the launcher's own output."""

import os
import sys
from collections import deque
from pathlib import Path

from asyncrl.errors import writing


def printable(text: str) -> str:
    """With an escape for each character that the encoding of stdout lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class Output:
    """The reading end of a child's stdout and stderr."""

    def __init__(self, fd: int, log: Path | None = None) -> None:
        self._fd, self._log = fd, log
        os.set_blocking(fd, False)
        self._partial = b""
        self.open = True
        self.last_lines: deque[str] = deque(maxlen=30)

    def fileno(self) -> int:
        return self._fd

    def relay(self) -> None:
        """Pass on the whole lines that have arrived, so that processes never mix within one."""
        try:
            # A pipe has no size, and a file may hold more than one read of a pipe would take.
            data = os.read(self._fd, max(1 << 20, os.fstat(self._fd).st_size))
        except BlockingIOError:
            return
        self.open = bool(data)
        data = self._partial + data
        cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) > 1 << 20:
            cut = len(data)
        self._partial = data[cut:]
        self._write(data[:cut])

    def close(self) -> None:
        self.relay()
        self._write(self._partial and self._partial + b"\n")
        os.close(self._fd)

    def _write(self, data: bytes) -> None:
        if not data:
            return
        if self._log:
            log, self._log = self._log, None  # After one failure, the parts must still be stopped.
            with writing(log), log.open("ab") as file:
                file.write(data)
            self._log = log
        text = data.decode(errors="replace")
        self.last_lines.extend(text.splitlines())
        sys.stdout.write(printable(text))
        sys.stdout.flush()

"""A fresh interpreter that imports the heavy modules once and forks a child for each part.

It never runs user code, so it has no threads and no CUDA context to fork, and children never
re-run `__main__`, as those of multiprocessing's forkserver do. It also outlives a launcher that
is killed, to end that launcher's processes and remove its sockets.
"""

import contextlib
import functools
import gc
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

_ORPHAN_GRACE = 6.0
"""Seconds for children to save and exit after their launcher has gone."""

_DEFAULT_ENVIRONMENT = {
    # numpy's OpenBLAS would start a thread per CPU in every child.
    "OPENBLAS_NUM_THREADS": "1",
    # torch's idle threads would spin on the cores that the other parts need.
    "OMP_WAIT_POLICY": "passive",
    # glibc would hand each large temporary back to the kernel, and fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
}

_START = (
    "import signal, sys\n"
    "for number in signal.SIGTERM, signal.SIGUSR2: signal.signal(number, signal.SIG_IGN)\n"
    "sys.path[:] = {path!r}; from asyncrl.launch.forkserver import serve; serve{args!r}"
)


class Forkserver:
    """The launcher's end. `events` gives ("forked", name, pid) and ("exited", name, code)."""

    def __init__(self, preload: Sequence[str], folder: str) -> None:
        self._socket, theirs = socket.socketpair()
        self.events = Connection(os.dup(self._socket.fileno()))
        with theirs:
            code = _START.format(
                path=[str(entry) for entry in sys.path],
                args=(theirs.fileno(), list(preload), folder),
            )
            self._process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # Out of the terminal's reach: Ctrl-C goes to the launcher, which stops the rest.
                start_new_session=True,
                env=_DEFAULT_ENVIRONMENT | os.environ,
            )

    def fork(self, name: str, control: int, output: int) -> None:
        """Ask for a child that takes its orders from `control` and prints to `output`."""
        socket.send_fds(self._socket, [b"\0"], [control, output])
        self.events.send(name)

    def close(self) -> None:
        """For use once the children have gone."""
        self._process.kill()
        self._process.wait()
        self.events.close()
        self._socket.close()


def kill_group(pid: int) -> None:
    """End a child together with whatever it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def serve(fd: int, preload: list[str], folder: str) -> None:
    """The forkserver's whole life."""
    # Children inherit this: when a whole job is signalled, its launcher stops them in order.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    gc.disable()
    for module in ["asyncrl.launch.child", *preload]:
        importlib.import_module(module)
    # Children then never scan these objects, which would be slow and copy their pages.
    gc.freeze()
    gc.enable()
    server = _Server(fd)
    with contextlib.suppress(EOFError, ConnectionError):
        server.obey()
    server.end_children()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


class _Server:
    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._launcher = Connection(os.dup(fd))
        self._children: dict[int, str] = {}
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def obey(self) -> None:
        while True:
            ready = wait([self._socket, self._signals])
            if self._signals in ready:
                self._signals.recv(4096)
                for name, code in self._reap():
                    self._launcher.send(("exited", name, code))
            if self._socket in ready:
                _, fds, _, _ = socket.recv_fds(self._socket, 1, 2)
                name = self._launcher.recv()
                pid = self._fork(*fds)
                self._children[pid] = name
                self._launcher.send(("forked", name, pid))

    def end_children(self) -> None:
        deadline = time.monotonic() + _ORPHAN_GRACE
        while self._children and time.monotonic() < deadline:
            time.sleep(0.02)
            self._reap()
        for pid in self._children:
            kill_group(pid)
            os.waitpid(pid, 0)

    def _fork(self, control: int, output: int) -> int:
        pid = os.fork()
        if pid == 0:
            try:
                os.setpgid(0, 0)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                # What a part forks, such as a vector env's workers, must stay easy to end.
                reset = functools.partial(signal.signal, signal.SIGTERM, signal.SIG_DFL)
                os.register_at_fork(after_in_child=reset)
                inherited: list[Any] = [self._socket, self._launcher, self._signals, self._wakeup]
                for each in inherited:
                    each.close()
                sys.modules["asyncrl.launch.child"].main(control, output)
            finally:
                os._exit(1)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # On both sides, so that it holds before either goes on.
        os.close(control)
        os.close(output)
        return pid

    def _reap(self) -> list[tuple[str, int]]:
        ended = []
        for pid in list(self._children):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                kill_group(pid)
                ended.append((self._children.pop(pid), os.waitstatus_to_exitcode(status)))
        return ended

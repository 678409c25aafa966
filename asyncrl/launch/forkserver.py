"""A fresh interpreter that imports the heavy modules once and forks a child for each part.

It never runs user code, so it has no threads and no CUDA context to fork, and children never
re-run `__main__`, as those of multiprocessing's forkserver do. It also outlives a launcher that
is killed, to stop that launcher's processes in order, keep their logs and remove their sockets.
"""

import contextlib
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
from pathlib import Path
from typing import BinaryIO, NamedTuple

from asyncrl.launch.launcher import ORPHAN_GRACE
from asyncrl.launch.signals import STOP_SIGNALS, in_forks

_DEFAULT_ENVIRONMENT = {
    # numpy's OpenBLAS would start a thread per CPU in every child.
    "OPENBLAS_NUM_THREADS": "1",
    # glibc would hand each large temporary back to the kernel, and fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
    # macOS would end a forked child that first used a system framework.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
}

# By default, torch's idle threads spin for a while, on cores that the other parts may need.
_SLEEPING = {"OMP_WAIT_POLICY": "passive"}

_START = (
    "import signal, sys\n"
    "for number in {signals}: signal.signal(number, signal.SIG_IGN)\n"
    "sys.path[:] = {path!r}; from asyncrl.launch.forkserver import serve; serve{args!r}"
)


class Request(NamedTuple):
    name: str
    log: Path | None
    lead_seconds: float
    """For a lead, how long it may take to stop once the launcher has gone. Otherwise 0."""
    preload: Sequence[str] = ()
    """Further modules to import before the fork."""


class _Child(NamedTuple):
    """A child, and copies of the launcher's pipes, which stay open if the launcher is killed."""

    request: Request
    control: BinaryIO
    output: BinaryIO


class Forkserver:
    """The launcher's end. `events` gives ("forked", name, pid) and ("exited", name, code)."""

    def __init__(self, preload: Sequence[str], folder: str, spins: bool = False) -> None:
        self.spins = spins
        """Whether idle threads spin in its children. That is fixed when torch is imported."""
        self._socket, theirs = socket.socketpair()
        self.events = Connection(os.dup(self._socket.fileno()))
        with theirs:
            code = _START.format(
                signals=list(map(int, STOP_SIGNALS)),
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
                env=_DEFAULT_ENVIRONMENT | ({} if spins else _SLEEPING) | os.environ,
            )

    def fork(self, request: Request, theirs: list[int], ours: list[int]) -> None:
        """Each list has one end of the child's control socket, and one of its output's pipe."""
        socket.send_fds(self._socket, [b"\0"], theirs + ours)
        self.events.send(request)

    def close(self) -> None:
        """End the forkserver. Its children must have gone already."""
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
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    _import_for_children(["asyncrl.launch.child", *preload])
    server = _Server(fd)
    with contextlib.suppress(EOFError, ConnectionError):
        server.obey()
    server.end_children()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _import_for_children(modules: Sequence[str]) -> None:
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    # Children then never scan these objects, which would be slow and copy their pages.
    gc.freeze()
    gc.enable()


class _Server:
    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._launcher = Connection(os.dup(fd))
        self._children: dict[int, _Child] = {}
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
                _, fds, _, _ = socket.recv_fds(self._socket, 1, 4)
                request = self._launcher.recv()
                _import_for_children(request.preload)
                ends: list[BinaryIO] = [os.fdopen(fd, "rb", 0) for fd in fds[2:]]
                pid = self._fork(fds[0], fds[1], ends)
                self._children[pid] = _Child(request, *ends)
                self._launcher.send(("forked", request.name, pid))

    def end_children(self) -> None:
        """End the leads first, so that they can call the other parts as they save."""
        leads = {pid: x.request.lead_seconds for pid, x in self._children.items()}
        self._end({pid for pid, seconds in leads.items() if seconds}, max([0, *leads.values()]))
        self._end(set(self._children), ORPHAN_GRACE)

    def _end(self, pids: set[int], seconds: float) -> None:
        for pid in pids:
            self._children[pid].control.close()  # This tells it to stop.
            os.kill(pid, signal.SIGCONT)  # One that is suspended could neither save nor end.
        deadline = time.monotonic() + seconds
        while pids & self._children.keys():
            time.sleep(0.02)
            self._drain()
            for pid in pids & self._children.keys() if time.monotonic() > deadline else ():
                kill_group(pid)
            self._reap()

    def _drain(self) -> None:
        """Read what the children write, since a child would block on a full pipe."""
        for request, control, output in self._children.values():
            with contextlib.suppress(OSError):
                if not control.closed and wait([control.fileno()], 0):
                    control.read(1 << 20)
                if (text := output.read(1 << 20)) and request.log:
                    with request.log.open("ab") as log:
                        log.write(text)

    def _fork(self, control: int, output: int, ends: list[BinaryIO]) -> int:
        pid = os.fork()
        if pid == 0:
            try:
                os.setpgid(0, 0)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                # What a part forks, such as a vector env's workers, must stay easy to end.
                in_forks[signal.SIGTERM] = signal.SIG_DFL
                in_forks[signal.SIGINT] = signal.default_int_handler
                inherited: list[socket.socket | Connection | BinaryIO]
                inherited = [self._socket, self._launcher, self._signals, self._wakeup]
                inherited += [*ends, *(x for child in self._children.values() for x in child[1:])]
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
                request, *ends = self._children.pop(pid)
                for end in ends:
                    end.close()
                ended.append((request.name, os.waitstatus_to_exitcode(status)))
        return ended

"""The life of one process under the local launcher.

Orders arrive as a `PartSpec`, then "cancel", then "exit". Reports go back as ("done", result),
("cancelled", None), ("failed", (kind, message)) or ("beat", whether_silence_is_excused).
While the job is watched, a `Question` may arrive too, and ("reply", Reply) goes back.
"""

import asyncio
import contextlib
import ctypes
import faulthandler
import functools
import os
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import uvloop
import zmq

from asyncrl.errors import Unavailable
from asyncrl.launch import heartbeat
from asyncrl.launch.launcher import Failure
from asyncrl.launch.network import Network
from asyncrl.launch.part import Host, Stuck, failed
from asyncrl.launch.probe import Probe, Question
from asyncrl.rpc.client import Client
from asyncrl.rpc.meter import Meter

_M_ARENA_MAX = -8  # From glibc's malloc.h.


@dataclass
class PartSpec:
    """A part, and the launcher's surroundings that it needs to unpickle and run."""

    name: str
    part: bytes
    network: Network
    timeout: float | None
    path: list[str]
    cwd: Path
    environ: dict[str, str]


class _Reporter:
    def __init__(self, control: Connection, name: str) -> None:
        self._control, self._name = control, name
        self._lock = threading.Lock()

    def send(self, kind: str, value: object = None) -> None:
        message = cloudpickle.dumps((kind, value))
        with self._lock, contextlib.suppress(OSError):
            self._control.send_bytes(message)

    def fail(self, error: BaseException, kind: Failure = Failure.RAISED) -> None:
        kind = Failure.LOST if isinstance(error, Unavailable) else kind
        kind = Failure.DIED if isinstance(error, Stuck) else kind
        self.send("failed", (kind, str(failed(self._name, error))))


_reporter: _Reporter | None = None


def is_a_part() -> bool:
    """Whether this process was started for one part, so that none of the user's other code runs."""
    return _reporter is not None


def report_failure(error: BaseException) -> bool:
    """Give this process up for dead, from any thread. False if it has no supervisor to tell."""
    if _reporter:
        _reporter.fail(error, Failure.DIED)
    return bool(_reporter)


def main(control_fd: int, output_fd: int) -> NoReturn:
    global _reporter
    os.dup2(output_fd, 1)
    os.dup2(output_fd, 2)
    os.close(output_fd)
    os.set_inheritable(control_fd, False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    control = Connection(control_fd)
    spec: PartSpec = control.recv()
    _reporter = _Reporter(control, spec.name)
    try:
        _take_surroundings(spec)
        uvloop.run(_run(spec, control, _reporter))
    except BaseException as error:
        _reporter.fail(error)
    _exit(1)


def _take_surroundings(spec: PartSpec) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text(spec.name, "utf-8", "replace")  # For `top` and `ps`.
    os.chdir(spec.cwd)
    sys.path[:] = spec.path
    os.environ.clear()
    os.environ.update(spec.environ)
    if spec.network.transport == "moolib" and "MALLOC_ARENA_MAX" not in spec.environ:
        # One heap for all threads: a message is then sent from memory that one arrived in, which
        # is still in the cache.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    # Siblings would otherwise share the generator states of their forkserver.
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


async def _run(spec: PartSpec, control: Connection, reporter: _Reporter) -> None:
    loop = asyncio.get_running_loop()
    try:
        transport = spec.network.open()
    except (OSError, ValueError, zmq.ZMQError) as error:
        if spec.network.folder.exists():
            raise
        raise Unavailable("The run ended as this part started.") from error
    orders: asyncio.Queue[str] = asyncio.Queue()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                if not isinstance(order := control.recv(), Question):
                    loop.call_soon_threadsafe(orders.put_nowait, order)
                else:
                    probe.ask(order)
        loop.call_soon_threadsafe(orders.put_nowait, "orphaned")

    def report(future: asyncio.Future[Any]) -> None:
        try:
            reporter.send("done", future.result())
        except BaseException as error:
            if cancelled and future.cancelled():
                reporter.send("cancelled")
            else:
                reporter.fail(error)

    cancelled = False
    probe = Probe(meter := Meter(), functools.partial(reporter.send, "reply"))
    threading.Thread(target=listen, daemon=True).start()
    with Client(transport):
        host = Host(cloudpickle.loads(spec.part), transport, threaded=True, meter=meter)
        if spec.timeout:
            heartbeat.start(functools.partial(reporter.send, "beat"), spec.timeout)
        host.work.add_done_callback(report)
        host.failure.add_done_callback(report)
        while await orders.get() == "cancel":
            cancelled = host.work.cancel()
        if not cancelled:
            cancelled = host.work.cancel()
        await asyncio.wait([host.work])
        await host.close()
    _exit(0)


def _exit(code: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)

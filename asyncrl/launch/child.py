"""The life of one process under the local launcher.

Orders arrive as a `Brief`, then "cancel", then "exit". Reports go back as ("done", result),
("cancelled", None) or ("failed", (message, caused_by_another_part)).
"""

import asyncio
import contextlib
import faulthandler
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

from asyncrl.errors import Unavailable
from asyncrl.launch.part import Host, failed
from asyncrl.rpc.client import Client
from asyncrl.rpc.zeromq import ZeroMQ


@dataclass
class Brief:
    """A part, and the launcher's surroundings that it needs to unpickle and run."""

    name: str
    part: bytes
    sockets: Path
    path: list[str]
    cwd: Path
    environ: dict[str, str]


class _Reporter:
    def __init__(self, control: Connection, name: str) -> None:
        self._control, self._name = control, name
        self._lock = threading.Lock()

    def send(self, kind: str, value: Any = None) -> None:
        message = cloudpickle.dumps((kind, value))
        with self._lock, contextlib.suppress(OSError):
            self._control.send_bytes(message)

    def fail(self, error: BaseException) -> None:
        self.send("failed", (str(failed(self._name, error)), isinstance(error, Unavailable)))


_reporter: _Reporter | None = None


def report_failure(error: BaseException) -> None:
    """Fail this part from any thread, even while its event loop is stuck."""
    if _reporter:
        _reporter.fail(error)


def main(control_fd: int, output_fd: int) -> NoReturn:
    global _reporter
    os.dup2(output_fd, 1)
    os.dup2(output_fd, 2)
    os.close(output_fd)
    os.set_inheritable(control_fd, False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable()
    control = Connection(control_fd)
    brief: Brief = control.recv()
    _reporter = _Reporter(control, brief.name)
    try:
        _take_surroundings(brief)
        uvloop.run(_run(brief, control, _reporter))
    except BaseException as error:
        _reporter.fail(error)
    _exit(1)


def _take_surroundings(brief: Brief) -> None:
    os.chdir(brief.cwd)
    sys.path[:] = brief.path
    os.environ.clear()
    os.environ.update(brief.environ)
    # Siblings would otherwise share the generator states of their forkserver.
    np.random.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


async def _run(brief: Brief, control: Connection, reporter: _Reporter) -> None:
    loop = asyncio.get_running_loop()
    transport = ZeroMQ(brief.sockets)
    orders: asyncio.Queue[str] = asyncio.Queue()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                loop.call_soon_threadsafe(orders.put_nowait, control.recv())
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
    threading.Thread(target=listen, daemon=True).start()
    with Client(transport):
        host = Host(cloudpickle.loads(brief.part), transport, threaded=True)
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

"""A process that trains the trials that its sweep sends it, one at a time.

The sweep sends pickled trials, and `STOP` to cut the current trial short. The worker answers each
trial with None, or with why it failed. If the sweep dies, the worker saves its trial and exits.
This module must not import torch, which has to wait until the process is held to its cores.
"""

import contextlib
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from asyncrl.launch.launcher import STOP_GRACE, Interrupt
from asyncrl.launch.program import open_launcher

STOP = b"stop"
STOPPED = "It was stopped by a signal."


def serve(fd: int, cores: list[int], launcher_name: str) -> None:
    if cores:
        os.sched_setaffinity(0, cores)
    os.set_inheritable(fd, False)
    connection, trials = Connection(fd), queue.SimpleQueue[bytes | None]()
    with (
        Interrupt() as interrupt,
        # The launcher's processes import torch while this one does.
        contextlib.closing(open_launcher(launcher_name, ["asyncrl.training.wiring"])) as launcher,
    ):
        threading.Thread(target=_listen, args=(connection, trials, interrupt), daemon=True).start()
        while trial := trials.get():
            try:
                error = pickle.loads(trial).attempt_in_worker(launcher)
            except KeyboardInterrupt:
                error = STOPPED
            with contextlib.suppress(OSError):
                connection.send(error)
        interrupt.requested = False


def _listen(
    connection: Connection, trials: queue.SimpleQueue[bytes | None], interrupt: Interrupt
) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            # A trial comes only after the answer to the last, so a late STOP cannot reach it.
            interrupt.requested = (message := connection.recv_bytes()) == STOP
            if message != STOP:
                trials.put(message)
    interrupt.requested = True
    trials.put(None)
    time.sleep(STOP_GRACE)
    os._exit(1)  # Under launcher=inline, an env that hangs would keep this process for ever.


@contextlib.contextmanager
def printing_to(path: Path) -> Iterator[None]:
    before = {number: os.dup(number) for number in (1, 2)}
    with path.open("ab") as log:
        for number in before:
            os.dup2(log.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        for number, fd in before.items():
            os.dup2(fd, number)
            os.close(fd)

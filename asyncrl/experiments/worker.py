"""A process that trains the trials that its sweep sends it, one at a time.

It is sent pickled trials, and `STOP` to cut the current one short. It answers each trial with
None, or with why it failed. If the sweep dies, it saves the trial and leaves.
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
from typing import Any

from asyncrl.errors import ConfigError, PartFailed
from asyncrl.launch.launcher import STOP_GRACE, Interrupt, Launcher
from asyncrl.launch.program import open_launcher

STOP = b"stop"


def serve(fd: int, cores: list[int], launcher_name: str) -> None:
    if cores:
        os.sched_setaffinity(0, cores)
    os.set_inheritable(fd, False)
    connection, trials = Connection(fd), queue.SimpleQueue[bytes | None]()
    with (
        Interrupt() as interrupt,
        # Its processes import torch while this one does.
        contextlib.closing(open_launcher(launcher_name, ["asyncrl.training.wiring"])) as launcher,
    ):
        threading.Thread(target=_listen, args=(connection, trials, interrupt), daemon=True).start()
        while trial := trials.get():
            error = _train(pickle.loads(trial), launcher if launcher_name == "local" else None)
            with contextlib.suppress(OSError):
                connection.send(error)
        interrupt.requested = False


def _listen(connection: Connection, trials: Any, interrupt: Interrupt) -> None:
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


def _train(trial: Any, launcher: Launcher | None) -> str | None:
    from asyncrl.cluster.start import start
    from asyncrl.training.display import Display

    class Logged(Display):
        def start(self, plan: Any, folder: Path, earlier: Any, step: int) -> None:
            stack.enter_context(_printing_to(folder / "logs" / "train.log"))
            super().start(plan, folder, earlier, step)

    try:
        with contextlib.ExitStack() as stack:
            session = trial.session()
            if Interrupt.pending():
                raise KeyboardInterrupt
            start(session, Logged(), launcher)
    except KeyboardInterrupt:
        return "It was stopped by a signal."
    except (ConfigError, PartFailed, OSError) as error:
        return str(error)
    return None


@contextlib.contextmanager
def _printing_to(path: Path) -> Iterator[None]:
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

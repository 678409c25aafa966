"""The signals that stop a run, and keeping our handlers of them out of the user's children."""

import os
import signal
import threading
from typing import Any

WARNING = getattr(signal, f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL')}", signal.SIGUSR2)
"""What SLURM sends before a job's time limit."""

STOP_SIGNALS = tuple(dict.fromkeys([signal.SIGINT, signal.SIGTERM, signal.SIGUSR2, WARNING]))
"""The signals that ask a job to stop. SLURM may send them to every process of the job."""

in_forks: dict[int, Any] = {}
"""The handlers that a forked child gets in place of ours, so that it can be ended as usual."""

_masks = threading.local()


def _hold() -> None:
    # A signal that came before the child had its handlers would be lost.
    _masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, in_forks)


def _release() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks.before)


def _hand_back() -> None:
    while in_forks:
        signal.signal(*in_forks.popitem())
    _release()


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_hand_back)

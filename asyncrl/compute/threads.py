"""Limits torch's threads in the event loop of a process that computes in another thread."""

import torch
from threadpoolctl import threadpool_limits


def use_one_in_this_thread() -> None:
    """Each thread that computes in parallel gets a team of its own.

    With a second team there can be more threads than cores. OpenMP then puts every idle thread to
    sleep at once, and waking it takes longer than most of an update's operations.
    """
    torch.get_num_threads()  # On its first use in a thread, torch sets that thread's count.
    threadpool_limits(1, "openmp")

"""Estimates the memory of a replay buffer, so that a capacity that is too large is refused."""

import contextlib
import math
from pathlib import Path

import numpy as np
import psutil

from asyncrl.data import Nest, leaves
from asyncrl.errors import ConfigError
from asyncrl.launch import slurm
from asyncrl.replay.frames import depth

_BOOKKEEPING = 64
"""About the bytes of one step's links, flags and priority."""


def step_bytes(obs: Nest, others: Nest, stacked: bool) -> int:
    """The bytes of one step. If `stacked`, each observation has only one frame that is new."""
    size = _BOOKKEEPING + sum(array.nbytes for _, array in leaves(others))
    for _, array in leaves(obs):
        frames = depth(np.shape(array), array.dtype)
        size += array.nbytes // (frames if stacked else 1) + 8 * frames + 8
    return size


def check_fits(capacity: int, each: int, key: str, limit: int) -> None:
    if (needed := capacity * each) > limit:
        raise ConfigError(
            f"{key}={capacity:,} needs {needed / 1e9:,.1f} GB, at {each:,} bytes a step, but there "
            f"are {limit / 1e9:,.1f} GB of memory. Lower it to well under {limit // each:,}."
        )


def total() -> int:
    """The machine's memory in bytes, or the limit of its container or SLURM job if that is less."""
    limit = min(psutil.virtual_memory().total, slurm.allocated_bytes() or math.inf)
    with contextlib.suppress(OSError, ValueError):
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(limit)

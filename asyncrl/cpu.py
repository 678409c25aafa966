"""This machine's processor."""

import contextlib
import math
import os
import platform
import re
from pathlib import Path


def model() -> str:
    with contextlib.suppress(OSError):  # Only Linux has this file.
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def cores() -> int:
    """Those that this process may use, which in a container can be far fewer than it sees."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(count, math.ceil(int(quota) / int(period)))
    return count

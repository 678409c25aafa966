"""Reports the name of this machine's processor, and how many of its cores a run may use."""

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
    """The cores that this process may use, which in a container can be far fewer than it sees."""
    has_affinity = hasattr(os, "sched_getaffinity")
    count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(count, math.ceil(int(quota) / int(period)))
    return count

"""This machine's processor."""

import contextlib
import math
import os
import platform
import re
from pathlib import Path


def model() -> str:
    return _field("model name") or platform.machine()


def is_intel() -> bool:
    return _field("vendor_id") == "GenuineIntel"


def cores() -> int:
    """Those that this process may use, which in a container can be far fewer than it sees."""
    count = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(count, math.ceil(int(quota) / int(period)))
    return count


def _field(name: str) -> str | None:
    found = re.search(rf"{name}\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else None

"""Collects the command, git commit, packages and hardware that run.json keeps for each start."""

import contextlib
import datetime
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

from asyncrl import cpu
from asyncrl.runs.record import Code, Start
from asyncrl.runs.secrets import scrub

PATCH = "changes.patch"


def start(code: Code) -> Start:
    program = Path(sys.argv[0])
    name = program.parent.name if program.name == "__main__.py" else program.name
    words = [os.fsencode(word).decode(errors="replace") for word in [name, *sys.argv[1:]]]
    return Start(now(), scrub(words), code, packages(sys.path), _hardware())


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat()


def working_copy(folder: Path) -> Code:
    """Describe the current git repository, and save its uncommitted changes in `folder`."""
    if not (commit := _git("rev-parse", "--verify", "HEAD").strip()):
        return Code()
    remote = _git("remote").split()
    url = _git("remote", "get-url", "origin" if "origin" in remote else remote[0]) if remote else ""
    patch = _git("diff", "--binary", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD", "--")
    (folder / PATCH).unlink(missing_ok=True)
    if patch:
        (folder / PATCH).write_bytes(scrub(patch).encode(errors="surrogateescape"))
    where = os.fsencode(url or _git("rev-parse", "--show-toplevel")).decode(errors="replace")
    return Code(public_url(where.strip()), commit, bool(patch))


def public_url(url: str) -> str:
    """Remove the user, password and query from a URL, since any of them can hold a token."""
    return scrub(url.partition("?")[0] if "://" in url else url)


def packages(path: Iterable[str]) -> dict[str, str]:
    """The installed versions, read from folder names because importlib.metadata is slow."""
    found = [x.stem.partition("-") for entry in path for x in Path(entry).glob("*.dist-info")]
    versions = {name.lower().replace("_", "-"): version for name, _, version in reversed(found)}
    return {"python": platform.python_version()} | dict(sorted(versions.items()))


def _hardware() -> dict[str, str]:
    # From the driver, because asking torch would start CUDA in this process.
    cards = sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))
    gpus = re.findall(r"Model:\s*(.*)", "\n".join(x.read_text("utf-8", "replace") for x in cards))
    return {
        "cpu": cpu.model(),
        "cores": str(cpu.cores()),
        "memory": f"{psutil.virtual_memory().total / 1e9:.0f} GB",
        "gpus": ", ".join(gpus) or "none",
        "system": f"{platform.system()} {platform.release()}",
    }


def _git(*words: str) -> str:
    """Return git's output, which is empty if there is no git, no repository or no answer."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", *words]
        return os.fsdecode(subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=20))
    return ""

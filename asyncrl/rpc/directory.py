"""Lets the transports find listeners on other machines, by files that only their owner reads."""

import contextlib
import hashlib
import os
import socket
from pathlib import Path

import psutil

from asyncrl.errors import ConfigError


def short_name(name: str) -> str:
    """A hash of the name, for a file or a socket, whose whole path holds about 100 bytes."""
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def own_address(interface: str | None) -> str:
    """This machine's IPv4 address on `interface`, or else the address of its host name."""
    found = psutil.net_if_addrs()
    with contextlib.suppress(OSError, KeyError, StopIteration):
        if interface is None:
            return socket.gethostbyname(socket.gethostname())
        return next(x.address for x in found[interface] if x.family == socket.AF_INET)
    where = f"on {interface}" if interface else "by that name"
    raise ConfigError(
        f"{socket.gethostname()} has no IPv4 address {where}. "
        f"Set network.interface to one of: {', '.join(found)}."
    )


class Directory:
    """A folder with one file for each name. A process that restarts replaces its entry."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def publish(self, name: str, entry: str) -> None:
        path = self._folder / short_name(name)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.touch(0o600)
        partial.write_text(entry)
        partial.replace(path)

    def look_up(self, name: str) -> str | None:
        try:
            return (self._folder / short_name(name)).read_text()
        except OSError:  # Not yet, or no longer, or just replaced on another machine.
            return None

"""Which transport a job's processes use."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from asyncrl.errors import ConfigError, suggest
from asyncrl.rpc.curve import CurveZeroMQ
from asyncrl.rpc.directory import own_address
from asyncrl.rpc.transport import Transport
from asyncrl.rpc.zeromq import ZeroMQ

MOOLIB_WARNING = (
    "moolib listens on every interface, has no authentication, and unpickles what arrives. "
    "Use it only on a network that you trust."
)


def check_transport(name: str) -> None:
    if name not in (known := ("zeromq", "moolib")):
        raise ConfigError(f"Unknown transport {name!r}. {suggest(name, known)}")
    if name == "moolib" and not find_spec("moolib"):
        raise ConfigError("transport=moolib needs moolib. Build it with scripts/install_moolib.")


@dataclass
class Network:
    folder: Path
    """A private folder for the sockets of one machine, or with `tcp` for the key and addresses."""
    tcp: bool = False
    interface: str | None = None
    timeout: float | None = None
    transport: str = "zeromq"
    sockets: Path | None = None
    neighbours: frozenset[str] = frozenset()
    """With `tcp`, the parts on this machine, whose sockets are in that private folder."""

    def open(self) -> Transport:
        if self.transport == "moolib":
            from asyncrl.rpc.moolib import Moolib  # It imports torch.

            host = own_address(self.interface) if self.tcp else "127.0.0.1"
            return Moolib(self.folder, host, self.timeout)
        if self.tcp:
            return CurveZeroMQ(
                self.folder, self.interface, self.timeout, self.sockets, self.neighbours
            )
        return ZeroMQ(self.folder)

"""Which transport a job's processes use."""

from dataclasses import dataclass
from pathlib import Path

from asyncrl.rpc.curve import CurveZeroMQ
from asyncrl.rpc.transport import Transport
from asyncrl.rpc.zeromq import ZeroMQ


@dataclass
class Network:
    folder: Path
    """Private. It holds sockets on one machine, and for `tcp` the key and the addresses."""
    tcp: bool = False
    interface: str | None = None
    timeout: float | None = None

    def open(self) -> Transport:
        if self.tcp:
            return CurveZeroMQ(self.folder, self.interface, self.timeout)
        return ZeroMQ(self.folder)

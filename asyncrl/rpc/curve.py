"""The ZeroMQ transport for runs on several machines: TCP, encrypted and authenticated with CURVE.
The key and each listener's address are files in a folder that all the machines share."""

import asyncio
from collections.abc import Callable, Collection
from pathlib import Path

import zmq
from zmq.utils import z85

from asyncrl.rpc.directory import Directory, own_address
from asyncrl.rpc.transport import Connection, Message, Send
from asyncrl.rpc.wire import MOST_BYTES
from asyncrl.rpc.zeromq import Dealer, Pump, ZeroMQ

_KEY = "the key of this run"
_LOOK_SECONDS = 0.1


def make_key(folder: Path) -> None:
    Directory(folder).publish(_KEY, zmq.curve_keypair()[1].decode())


class CurveZeroMQ(ZeroMQ):
    """Serves only clients that have the key, which anyone who can read `folder` has.

    A link that is silent for `timeout` seconds counts as lost. The `neighbours` are on this
    machine, and are reached without encryption, through sockets in the private folder `sockets`.
    """

    def __init__(
        self,
        folder: Path,
        interface: str | None,
        timeout: float | None,
        sockets: Path | None = None,
        neighbours: Collection[str] = (),
    ) -> None:
        super().__init__(sockets or folder)
        self._neighbours = neighbours
        self._directory, self._interface, self._timeout = Directory(folder), interface, timeout
        self._secret = (self._directory.look_up(_KEY) or "").encode()
        self._public = zmq.curve_public(self._secret)
        # Without this, ZeroMQ would serve any client that knew the public key.
        guard = self._context.socket(zmq.REP)
        guard.bind("inproc://zeromq.zap.01")
        self._guard = Pump(guard, self._check_key)

    def connect(self, name: str, on_reply: Send, on_lost: Callable[[], None]) -> Connection:
        if name in self._neighbours:
            return super().connect(name, on_reply, on_lost)
        return _Seeker(self, name, on_reply, on_lost)

    def close(self) -> None:
        self._guard.close()
        super().close()

    def _bind(self, socket: zmq.Socket, name: str) -> None:
        if name in self._neighbours:  # First, because a bind takes the options that are set then.
            super()._bind(socket, name)
        self._secure(socket).curve_server = True
        socket.bind(f"tcp://{own_address(self._interface)}:*")
        self._directory.publish(name, socket.getsockopt_string(zmq.LAST_ENDPOINT))

    def _secure(self, socket: zmq.Socket) -> zmq.Socket:
        socket.curve_secretkey, socket.curve_publickey = self._secret, self._public
        if socket.type == zmq.DEALER:
            socket.curve_serverkey = self._public
        socket.maxmsgsize, socket.reconnect_ivl = MOST_BYTES, 100
        if self._timeout:
            socket.heartbeat_ivl = int(min(self._timeout / 4, 10) * 1000)
            socket.heartbeat_timeout = int(min(self._timeout, 86_400) * 1000)
        return socket

    def _check_key(self, request: Message) -> None:
        version, number, *_, mechanism, key = map(bytes, request)
        known = mechanism == b"CURVE" and key == z85.decode(self._public)
        self._guard.send([version, number, b"200" if known else b"400", b"", b"", b""])


class _Seeker:
    """A connection that holds messages back and polls for the address until a listener answers."""

    def __init__(
        self, transport: CurveZeroMQ, name: str, on_reply: Send, on_lost: Callable[[], None]
    ) -> None:
        self._transport, self._name = transport, name
        self._on_reply, self._on_lost = on_reply, on_lost
        self._held: list[Message] | None = []
        self._address: str | None = None
        self._dealer: Dealer | None = None
        self._timer = asyncio.get_running_loop().call_soon(self._look)

    def send(self, message: Message) -> None:
        if self._held is not None:
            self._held.append(message)
        elif self._dealer:
            self._dealer.send(message)

    def close(self) -> None:
        self._timer.cancel()
        if self._dealer:
            self._dealer.close()

    def _look(self) -> None:
        address = self._transport._directory.look_up(self._name)
        if address and address != self._address:
            self.close()
            socket, self._address = (
                self._transport._secure(self._transport._socket(zmq.DEALER)),
                address,
            )
            self._dealer = Dealer(socket, address, self._on_reply, self._lost, self._greeted)
        self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

    def _greeted(self) -> None:
        self._timer.cancel()
        held, self._held = self._held or [], None
        for message in held:
            self.send(message)

    def _lost(self) -> None:
        self._address = None  # If nothing has been sent, the next look tries again.
        if self._held is None:
            self._on_lost()

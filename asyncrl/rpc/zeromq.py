"""The ZeroMQ transport: ipc sockets in a folder that only its owner can enter."""

import asyncio
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path

import zmq

from asyncrl.rpc.transport import Connection, Listener, Message, Send

# Plain ints: arithmetic on pyzmq's enums costs more than the calls that take them.
_EVENTS, _POLLIN, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)
_READS_PER_TURN = 64


class ZeroMQ:
    """Connects the processes of one machine that were given the same `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._context = zmq.Context()

    def listen(self, name: str, on_request: Callable[[Message, Send], None]) -> Listener:
        def reply(peer: bytes, message: Message) -> None:
            listener.send([peer, *message])

        def on_message(frames: Message) -> None:
            on_request(frames[1:], functools.partial(reply, bytes(frames[0])))

        socket = self._socket(zmq.ROUTER)
        socket.bind(self._address(name))
        listener = _Pump(socket, on_message)
        return listener

    def connect(self, name: str, on_reply: Send, on_lost: Callable[[], None]) -> Connection:
        return _Dealer(self._socket(zmq.DEALER), self._address(name), on_reply, on_lost)

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _socket(self, kind: int) -> zmq.Socket:
        socket = self._context.socket(kind)
        # Clients bound their calls in flight. ZeroMQ's own bound would drop replies silently.
        socket.hwm = 0
        socket.linger = 0
        socket.reconnect_ivl = 10
        return socket

    def _address(self, name: str) -> str:
        # A socket's path holds about 100 bytes, whatever the length of the name.
        return f"ipc://{self._folder}/{hashlib.sha256(name.encode()).hexdigest()[:12]}"


class _Pump:
    """Feeds a socket's messages to a callback, with no future or task per message."""

    def __init__(self, socket: zmq.Socket, on_message: Send) -> None:
        self._socket, self._on_message = socket, on_message
        self._loop = asyncio.get_running_loop()
        self._fd = socket.fileno()
        self._loop.add_reader(self._fd, self.read)
        self._loop.call_soon(self.read)

    def read(self, limit: int = _READS_PER_TURN) -> None:
        socket = self._socket
        for _ in range(limit):
            if socket.closed or not socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                return
            frames = [socket.recv(copy=False)]
            while frames[-1].more:
                frames.append(socket.recv(copy=False))
            self._on_message([frame.buffer for frame in frames])
        self._loop.call_soon(self.read)

    def send(self, message: Message) -> None:
        socket = self._socket
        if socket.closed:
            return
        for frame in message[:-1]:
            socket.send(frame, _MORE, copy=False)
        socket.send(message[-1], copy=False)
        # The descriptor is edge-triggered, and a send can swallow the edge of an arrival.
        if socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
            self._loop.call_soon(self.read)

    def close(self) -> None:
        if not self._socket.closed:
            self._loop.remove_reader(self._fd)
            self._socket.close()


class _Dealer(_Pump):
    """A client's socket. It closes on a disconnect, so that nothing is ever sent again."""

    def __init__(
        self, socket: zmq.Socket, address: str, on_reply: Send, on_lost: Callable[[], None]
    ) -> None:
        self._on_lost = on_lost
        events = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://watch-{id(self)}")
        self._monitor = _Pump(events, self._disconnected)
        socket.connect(address)
        super().__init__(socket, on_reply)

    def _disconnected(self, _event: Message) -> None:
        self.read(limit=2**62)
        self.close()
        self._on_lost()

    def close(self) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
        self._monitor.close()
        super().close()

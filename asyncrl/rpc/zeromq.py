"""The default RPC transport on one machine: ZeroMQ's ipc sockets, in a private folder."""

import asyncio
import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import zmq
from zmq.utils.monitor import parse_monitor_message

from asyncrl.rpc.directory import short_name
from asyncrl.rpc.transport import Connection, Listener, Message, Send

# Plain ints: arithmetic on pyzmq's enums costs more than the calls that take them.
_EVENTS, _POLLIN, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)
_READS_PER_TURN = 64
_numbers = itertools.count()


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
        self._bind(socket, name)
        listener = Pump(socket, on_message)
        return listener

    def connect(self, name: str, on_reply: Send, on_lost: Callable[[], None]) -> Connection:
        return Dealer(self._socket(zmq.DEALER), self._address(name), on_reply, on_lost)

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
        return f"ipc://{self._folder}/{short_name(name)}"

    def _bind(self, socket: zmq.Socket, name: str) -> None:
        socket.bind(self._address(name))


class Pump:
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


class Dealer(Pump):
    """A client's socket. It closes on a disconnect, so that nothing is ever sent again."""

    def __init__(
        self,
        socket: zmq.Socket,
        address: str,
        on_reply: Send,
        on_lost: Callable[[], None],
        on_greeted: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_lost, self._on_greeted = on_lost, on_greeted
        watched = zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED
        events = socket.get_monitor_socket(watched, f"inproc://watch-{next(_numbers)}")
        self._monitor = Pump(events, self._on_event)
        socket.connect(address)
        super().__init__(socket, on_reply)

    def _on_event(self, event: Message) -> None:
        if parse_monitor_message(list(map(bytes, event)))["event"] != zmq.EVENT_DISCONNECTED:
            self._on_greeted()
            return
        self.read(limit=2**62)
        self.close()
        self._on_lost()

    def close(self) -> None:
        if not self._socket.closed:
            self._socket.disable_monitor()
        self._monitor.close()
        super().close()

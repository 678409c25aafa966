"""The transport that `transport=moolib` chooses, which carries RPC messages by moolib's calls.
moolib unpickles what arrives, from anyone and on every interface, so it needs a trusted network."""

import asyncio
import contextlib
import functools
import socket
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from asyncrl.extras import require
from asyncrl.internals import tensor_use_count
from asyncrl.rpc.codec import Buffer
from asyncrl.rpc.directory import Directory
from asyncrl.rpc.transport import Connection, Listener, Message, Send

_LOOK_SECONDS = 0.1
_HOLD_SECONDS = 0.1
"""The longest that a request's answer waits for a reply to carry, well within any time-out."""
_LARGE = 16_384

_Frame = str | torch.Tensor
"""One buffer of a message, in a form that moolib sends without pickling it."""
_Answer = Callable[[object], None]
"""Completes a call that has arrived, with its result."""


class Moolib:
    """Each message is one moolib call, except that a prompt reply goes as a request's answer.

    moolib runs calls on many threads in any order, so each carries its number in its stream. A
    listener counts as lost when its entry in the directory changes, or a call to it times out.
    With a time-out, a caller keeps asking whether any reply has been lost, as on a cut link.
    """

    def __init__(self, folder: Path, host: str, timeout: float | None) -> None:
        self._directory, self._host, self._timeout = Directory(folder), host, timeout
        self._loop = asyncio.get_running_loop()
        self._streams: dict[str, _Stream] = {}
        self._listeners: dict[str, _Listener] = {}
        self._connected: set[str] = set()
        self._broken: set[str] = set()
        """The labels of the streams in which a reply has been lost."""
        self._packer = _Packer()

    def listen(self, name: str, on_request: Callable[[Message, Send], None]) -> Listener:
        listener = _Listener(self, name, on_request)
        self._listeners[listener.id] = listener
        server, address = self._server
        self._directory.publish(name, f"{address} {server.get_name()} {listener.id}")
        return listener

    def connect(self, name: str, on_reply: Send, on_lost: Callable[[], None]) -> Connection:
        return _Caller(self, name, on_reply, on_lost)

    def close(self) -> None:
        self._streams.clear()
        for peer in ("_server", "_client"):
            vars(self).pop(peer, None)

    @functools.cached_property
    def _client(self) -> Any:
        return self._make_peer()

    @functools.cached_property
    def _server(self) -> tuple[Any, str]:
        with socket.create_server((self._host, 0)) as probe:  # moolib cannot say what port it got.
            address = f"{self._host}:{probe.getsockname()[1]}"
        server = self._make_peer()
        # It is answered on moolib's thread, so a busy event loop does not count as lost.
        broken = self._broken
        server.define_deferred("is_whole", lambda answer, label: answer(label not in broken))
        server.listen(address)
        return server, address

    def _make_peer(self) -> Any:
        peer = require("moolib", "transport=moolib").Rpc()
        peer.set_name(uuid.uuid4().hex)
        peer.set_transports(["tcp/ip"])
        peer.set_timeout(self._timeout or 86_400)
        for kind, deliver in ("request", self._on_request), ("reply", self._on_reply):
            peer.define_deferred(kind, functools.partial(self._from_any_thread, deliver))
        return peer

    def _from_any_thread(self, function: Callable[..., None], *args: object) -> None:
        try:  # noqa: SIM105 (`suppress` would be three more calls for each message)
            self._loop.call_soon_threadsafe(function, *args)
        except RuntimeError:  # The event loop has closed.
            pass

    def _on_request(self, answer: _Answer, label: str, number: int, *frames: _Frame) -> None:
        if stream := self._streams.get(label) or self._accept(label):
            stream.hold(answer)
            stream.receive(number, frames)
        else:
            answer(None)

    def _on_reply(self, answer: _Answer, link: str, number: int, *frames: _Frame) -> None:
        answer(None)
        if stream := self._streams.get(link):
            stream.receive(number, frames)

    def _accept(self, label: str) -> "_Stream | None":
        listener, link, sender = label.split()
        if listener not in self._listeners:
            return None
        stream = self._streams[label] = _Stream(self, self._server[0], sender, "reply", link)
        on_request = self._listeners[listener].on_request
        stream.on_message = lambda message: on_request(message, stream.send)
        stream.on_lost = functools.partial(self._broken.add, label)
        return stream


class _Stream:
    """One end of a connection. `label` names the other end among the streams of `peer`."""

    def __init__(self, transport: Moolib, own: Any, peer: str, kind: str, label: str) -> None:
        self.on_message: Send = lambda message: None
        self.on_lost: Callable[[], None] = lambda: None
        self.open = True
        answered = functools.partial(transport._from_any_thread, self._on_answer)
        self._call = functools.partial(own.async_callback, peer, kind, answered, label)
        self._loop, self._pack = transport._loop, transport._packer.pack
        self._held: deque[_Answer] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._sent = self._received = 0
        self._early: dict[int, Message] = {}

    def send(self, message: Message) -> None:
        if not self.open:
            return
        numbered = [self._sent, *self._pack(message)]
        self._sent += 1
        if self._held:
            self._held.popleft()(numbered)
        else:
            self._call(*numbered)

    def hold(self, answer: _Answer) -> None:
        self._held.append(answer)
        self._timer = self._timer or self._loop.call_later(_HOLD_SECONDS, self._release)

    def receive(self, number: int, frames: Sequence[_Frame]) -> None:
        if number >= self._received:
            self._early[number] = list(map(_unpack, frames))
        while self.open and self._received in self._early:
            self._received += 1
            self.on_message(self._early.pop(self._received - 1))

    def _release(self) -> None:
        self._timer = None
        while self._held:
            self._held.popleft()(None)

    def _on_answer(self, numbered: list[Any] | None, error: str | None) -> None:
        if error:
            self.on_lost()
        elif numbered:
            self.receive(numbered[0], numbered[1:])


class _Packer:
    """moolib would pickle bytes. It has its own way for text, and does not even copy a tensor.

    Its one socket thread must never need the GIL: `connect` and `listen` hold the GIL while they
    wait for that thread. torch takes the GIL when the last C++ reference to a Python tensor goes,
    so each tensor has one more, in a DLPack capsule, until a later message finds moolib done.
    """

    def __init__(self) -> None:
        self._lent: list[tuple[torch.Tensor, int, object]] = []

    def pack(self, message: Message) -> list[_Frame]:
        if self._lent:
            self._lent = [loan for loan in self._lent if tensor_use_count(loan[0])() > loan[1]]
        return list(map(self._pack_frame, message))

    def _pack_frame(self, frame: Buffer) -> _Frame:
        if not isinstance(frame, np.ndarray):
            if len(frame) <= _LARGE:
                return str(frame, "latin-1")
            frame = np.frombuffer(bytearray(frame), np.uint8)
        tensor = torch.from_numpy(frame)
        capsule = to_dlpack(tensor)
        self._lent.append((tensor, tensor_use_count(tensor)(), capsule))
        return tensor


def _unpack(frame: _Frame) -> Buffer:
    return frame.encode("latin-1") if isinstance(frame, str) else frame.numpy()


class _Listener:
    def __init__(
        self, transport: Moolib, name: str, on_request: Callable[[Message, Send], None]
    ) -> None:
        self.id, self.on_request = uuid.uuid4().hex, on_request
        self._transport, self._name = transport, name

    def close(self) -> None:
        transport = self._transport
        if transport._listeners.pop(self.id, None):
            with contextlib.suppress(OSError):
                transport._directory.publish(self._name, "")
            for key in [key for key in transport._streams if key.startswith(self.id)]:
                transport._streams.pop(key).open = False


class _Caller:
    """Holds messages back until there is a listener."""

    def __init__(
        self, transport: Moolib, name: str, on_reply: Send, on_lost: Callable[[], None]
    ) -> None:
        self._transport, self._name, self._link = transport, name, uuid.uuid4().hex
        self._on_reply, self._on_lost = on_reply, on_lost
        self._held: list[Message] = []
        self._entry: str | None = None
        self._stream: _Stream | None = None
        self._peer = self._label = ""
        self._next_check = 0.0
        self._timer = transport._loop.call_soon(self._look)

    def send(self, message: Message) -> None:
        (self._stream.send if self._stream else self._held.append)(message)

    def close(self) -> None:
        self._timer.cancel()
        if stream := self._transport._streams.pop(self._link, None):
            stream.open = False

    def _look(self) -> None:
        transport = self._transport
        self._timer = transport._loop.call_later(_LOOK_SECONDS, self._look)
        entry = transport._directory.look_up(self._name)
        if self._entry and entry not in (self._entry, None):
            self._lose()
        elif entry and not self._entry:
            self._entry, (address, self._peer, listener) = entry, entry.split()
            if address not in transport._connected:
                transport._connected.add(address)
                transport._client.connect(address)
            self._label = f"{listener} {self._link} {transport._client.get_name()}"
            stream = _Stream(transport, transport._client, self._peer, "request", self._label)
            stream.on_message, stream.on_lost = self._on_reply, self._lose
            self._stream = transport._streams[self._link] = stream
            while self._held:
                stream.send(self._held.pop(0))
        elif self._entry and transport._timeout and transport._loop.time() > self._next_check:
            self._next_check = transport._loop.time() + min(transport._timeout / 4, 10)
            checked = functools.partial(transport._from_any_thread, self._on_check)
            transport._client.async_callback(self._peer, "is_whole", checked, self._label)

    def _on_check(self, is_whole: bool | None, error: str | None) -> None:
        if error or not is_whole:
            self._lose()

    def _lose(self) -> None:
        if self._stream and self._stream.open:
            self.close()
            self._on_lost()

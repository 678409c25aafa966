"""The format of an RPC message: a list of numbered calls or replies, each of which can be decoded
alone, followed by their arrays' buffers. Clients and servers both write and read it."""

import asyncio
from dataclasses import dataclass

import msgspec

from asyncrl.rpc import codec
from asyncrl.rpc.transport import Message, Send

Entry = tuple[int, str, bytes]
"""A call's number, its method (in a reply: empty, or the traceback), and its encoded payload.

Beside a traceback, the payload says whether the method failed because another part had died.
"""

MOST_BYTES = 2**31
"""The limit on one call's arguments, and on its result."""

_decode = msgspec.msgpack.Decoder(list[Entry]).decode


@dataclass
class Traffic:
    """The bytes of the messages that have been sent and received, without a transport's own."""

    sent: int = 0
    received: int = 0


traffic = Traffic()
"""The totals of this process."""


class Outbox:
    """Collects the entries of one message."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._entries: list[Entry] = []
        self._buffers: list[codec.Buffer] = []

    def add(self, number: int, label: str, payload: object) -> None:
        """Encode `payload` now, so that its owner may change it afterwards."""
        before = len(self._buffers)
        header = codec.encode(payload, self._buffers)
        if (size := len(header) + sum(map(len, self._buffers[before:]))) > MOST_BYTES:
            del self._buffers[before:]
            raise ValueError(
                f"{size:,} bytes are too many for one call or result: the limit is {MOST_BYTES:,}. "
                "Send them in parts."
            )
        self._entries.append((number, label, header))

    def flush(self) -> None:
        if self._entries:
            message = [msgspec.msgpack.encode(self._entries), *self._buffers]
            self._entries, self._buffers = [], []
            traffic.sent += sum(map(len, message))
            self._send(message)

    def flush_soon(self) -> None:
        """Call this after `add`. It sends once the rest of this pass of the event loop has run."""
        if len(self._entries) == 1:
            asyncio.get_running_loop().call_soon(self.flush)


def read(message: Message) -> tuple[list[Entry], Message]:
    """A message's entries, and the buffers to decode their payloads with."""
    traffic.received += sum(map(len, message))
    return _decode(message[0]), message[1:]

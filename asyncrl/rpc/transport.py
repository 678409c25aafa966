"""The interface that carries RPC messages, and `InProcess`, its form for `launcher=inline`."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from asyncrl.rpc.codec import Buffer

Message = list[Buffer]
Send = Callable[[Message], None]


class Listener(Protocol):
    def close(self) -> None: ...


class Connection(Protocol):
    def send(self, message: Message) -> None: ...

    def close(self) -> None: ...


class Transport(Protocol):
    """Delivers messages by name, in order and at most once. Callbacks run in the event loop.

        listener = transport.listen("echo", lambda message, reply: reply(message))
        connection = transport.connect("echo", on_reply, on_lost)
        connection.send([b"hello"])    # waits for "echo" if it is not listening yet

    `on_lost` is called once if the listener goes away, and that connection is then spent.
    """

    def listen(self, name: str, on_request: Callable[[Message, Send], None]) -> Listener: ...

    def connect(self, name: str, on_reply: Send, on_lost: Callable[[], None]) -> Connection: ...

    def close(self) -> None: ...


class InProcess:
    """A transport within one event loop. It has no clock or thread, so its order is repeatable."""

    def __init__(self) -> None:
        self._mailboxes: defaultdict[str, _Mailbox] = defaultdict(_Mailbox)

    def listen(self, name: str, on_request: Callable[[Message, Send], None]) -> Listener:
        mailbox = self._mailboxes[name]
        mailbox.on_request = on_request
        mailbox.deliver()
        return mailbox

    def connect(self, name: str, on_reply: Send, on_lost: Callable[[], None]) -> Connection:
        return _Link(self._mailboxes[name], on_reply, on_lost)

    def close(self) -> None:
        self._mailboxes.clear()


class _Mailbox:
    def __init__(self) -> None:
        self.on_request: Callable[[Message, Send], None] | None = None
        self.waiting: list[tuple[Message, Send]] = []
        self.links: list[_Link] = []

    def deliver(self) -> None:
        if self.on_request:
            for message, reply in self.waiting:
                asyncio.get_running_loop().call_soon(self.on_request, message, reply)
            self.waiting.clear()

    def close(self) -> None:
        self.on_request = None
        for link in self.links:
            asyncio.get_running_loop().call_soon(link.on_lost)
        self.links.clear()


class _Link:
    def __init__(self, mailbox: _Mailbox, on_reply: Send, on_lost: Callable[[], None]) -> None:
        self._mailbox, self._on_reply, self.on_lost = mailbox, on_reply, on_lost
        mailbox.links.append(self)

    def send(self, message: Message) -> None:
        self._mailbox.waiting.append((message, self._reply))
        self._mailbox.deliver()

    def _reply(self, message: Message) -> None:
        if self in self._mailbox.links:
            asyncio.get_running_loop().call_soon(self._on_reply, message)

    def close(self) -> None:
        if self in self._mailbox.links:
            self._mailbox.links.remove(self)

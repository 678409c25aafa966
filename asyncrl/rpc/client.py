"""The calling side: one channel per part, with bounded calls in flight."""

import asyncio
import contextvars
import itertools
from typing import Any, NamedTuple

from asyncrl.errors import RemoteError, Unavailable, UnavailableBeyond
from asyncrl.rpc import codec, wire
from asyncrl.rpc.transport import Message, Transport

_current: contextvars.ContextVar["Client"] = contextvars.ContextVar("client")


class MethodSpec(NamedTuple):
    batch: int | None
    in_flight: int


class Client:
    """Resolves handles. While it is entered, it serves this task and the tasks that it starts."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._channels: dict[str, Channel] = {}

    def __enter__(self) -> "Client":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        for channel in self._channels.values():
            channel.close()

    @staticmethod
    def current() -> "Client":
        try:
            return _current.get()
        except LookupError:
            raise RuntimeError(
                "A handle works only inside a running Program. "
                "Pass it to program.spawn or program.serve, and call it there."
            ) from None

    def channel(self, part: str) -> "Channel":
        channel = self._channels.get(part)
        if channel is None or channel.lost:
            channel = self._channels[part] = Channel(self._transport, part)
        return channel


class _Call(NamedTuple):
    method: str
    reply: asyncio.Future[Any]
    slots: asyncio.Semaphore | None


class Channel:
    """The calls of one process to one part, for as long as that part lives."""

    def __init__(self, transport: Transport, part: str) -> None:
        self.lost = False
        self._part = part
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._calls: dict[int, _Call] = {}
        self._slots: dict[str, asyncio.Semaphore] = {}
        self._connection = transport.connect(part, self._on_reply, self._on_lost)
        self._outbox = wire.Outbox(self._connection.send)

    async def call(self, method: str, spec: MethodSpec, args: Any, kwargs: Any) -> Any:
        slots = self._slots.get(method)
        if slots is None:
            slots = self._slots[method] = asyncio.Semaphore(spec.in_flight)
        await slots.acquire()
        try:
            reply = self._add(method, args, kwargs, slots)
        except BaseException:
            slots.release()
            raise
        if spec.batch:
            self._outbox.flush_soon()
        else:
            self._outbox.flush()
        return await reply

    def start(self, method: str, args: Any, kwargs: Any) -> asyncio.Future[Any]:
        reply = self._add(method, args, kwargs, None)
        self._outbox.flush()
        return reply

    def close(self) -> None:
        self._connection.close()

    def _add(
        self, method: str, args: Any, kwargs: Any, slots: asyncio.Semaphore | None
    ) -> asyncio.Future[Any]:
        if self.lost:
            raise self._unavailable(method)
        number = next(self._numbers)
        self._outbox.add(number, method, [list(args), kwargs])
        reply = self._loop.create_future()
        self._calls[number] = _Call(method, reply, slots)
        return reply

    def _on_reply(self, message: Message) -> None:
        entries, buffers = wire.read(message)
        for number, traceback, payload in entries:
            method, reply = self._finish(number)
            if reply.cancelled():
                continue
            try:
                result = codec.decode(payload, buffers)
                if traceback:
                    kind = UnavailableBeyond if result else RemoteError
                    raise kind(f"{self._part}.{method} raised:\n{traceback}")
                reply.set_result(result)
            except Exception as error:
                reply.set_exception(error)

    def _on_lost(self) -> None:
        self.lost = True
        for number in list(self._calls):
            method, reply = self._finish(number)
            if not reply.cancelled():
                reply.set_exception(self._unavailable(method))

    def _finish(self, number: int) -> tuple[str, asyncio.Future[Any]]:
        # A cancelled call keeps its slot until here, because the server still holds it.
        call = self._calls.pop(number)
        if call.slots:
            call.slots.release()
        return call.method, call.reply

    def _unavailable(self, method: str) -> Unavailable:
        return Unavailable(f"{self._part} went away before it answered a call to {method}.")

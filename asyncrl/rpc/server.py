"""The serving side: runs calls on one object, and merges those of its batched methods."""

import asyncio
import contextvars
import functools
import inspect
import sys
from collections import deque
from collections.abc import Coroutine
from typing import Any, NamedTuple

import msgspec

from asyncrl.errors import Unavailable
from asyncrl.rpc import batching, codec, meter, wire
from asyncrl.rpc.remote import remote_methods
from asyncrl.rpc.tracebacks import describe
from asyncrl.rpc.transport import Message, Send, Transport
from asyncrl.rpc.worker import offload


class _Call(NamedTuple):
    number: int
    outbox: wire.Outbox
    arguments: tuple[tuple[Any, ...], dict[str, Any]]


class Server:
    """Serves `target` under `name`. `failure` is set if a method tries to end the process."""

    def __init__(
        self, target: object, name: str, transport: Transport, failure: asyncio.Future[None]
    ) -> None:
        self._target = target
        self._specs = remote_methods(type(target))
        self._rows: dict[str, deque[_Call]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._failure, self._meter = failure, meter.current()
        self._is_async = functools.lru_cache(inspect.iscoroutinefunction)
        self._listener = transport.listen(name, self._on_request)

    async def close(self) -> None:
        self._listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_request(self, message: Message, reply: Send) -> None:
        try:
            entries, buffers = wire.read(message)
        except (ValueError, IndexError, msgspec.DecodeError) as error:
            print(f"A malformed message was refused: {error}", file=sys.stderr)
            return
        outbox = wire.Outbox(reply)
        for number, method, payload in entries:
            try:
                args, kwargs = codec.decode(payload, buffers)
                self._accept(method, _Call(number, outbox, (tuple(args), kwargs)))
                self._meter.calls += 1
            except Exception as error:
                outbox.add(number, describe(error), None)
        outbox.flush()

    def _accept(self, method: str, call: _Call) -> None:
        limit = self._specs[method].batch
        if limit is None:
            self._start(self._answer(method, [call]))
            return
        if method not in self._rows:
            self._rows[method] = deque()
            self._start(self._answer_batches(method, limit))
        self._rows[method].append(call)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer_batches(self, method: str, limit: int) -> None:
        """A batch goes at once. What arrives while it runs is the next one."""
        rows = self._rows[method]
        while rows:
            calls = [rows.popleft()]
            layout = batching.layout(calls[0].arguments) if rows else None
            while rows and len(calls) < limit and batching.layout(rows[0].arguments) == layout:
                calls.append(rows.popleft())
            await self._answer(method, calls)
        del self._rows[method]

    async def _answer(self, method: str, calls: list[_Call]) -> None:
        answered, began = 0, self._meter.begin_answer(method)
        try:
            if self._specs[method].batch is None:
                results = [await self._invoke(method, *calls[0].arguments)]
            else:
                arguments = batching.stack_rows([call.arguments for call in calls])
                results = batching.split_rows(await self._invoke(method, *arguments), len(calls))
            for call, result in zip(calls, results, strict=True):
                call.outbox.add(call.number, "", result)
                answered += 1
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise  # The server is closing. Otherwise it is what the method awaited that ended.
            text = describe(error)
            for call in calls[answered:]:
                call.outbox.add(call.number, text, isinstance(error, Unavailable))
        except SystemExit as exit:
            if not self._failure.done():
                self._failure.set_exception(exit)
        for call in calls:
            call.outbox.flush()
        self._meter.end_answer(method, len(calls), began)

    async def _invoke(self, method: str, args: Any, kwargs: Any) -> Any:
        function = getattr(self._target, method)
        if self._is_async(function):
            return await function(*args, **kwargs)
        return await offload(functools.partial(function, *args, **kwargs))

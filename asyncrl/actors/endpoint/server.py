"""The HTTP server behind all the addresses of one process.

It has a thread of its own, so that it can still answer a client that blocks the Loops' event loop.
"""

import asyncio
import contextlib
import json
import socket
import sys
import threading
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from types import FrameType
from typing import TypeVar

from aiohttp import web

from asyncrl.actors.endpoint.address import CLOSED, Address
from asyncrl.actors.endpoint.requests import Refusal, Request, read_request
from asyncrl.actors.endpoint.responses import Json, error_body, model_list

T = TypeVar("T")

_MOST_BYTES = 2**26
_SECONDS_PER_LOOK = 1.0
_MOST_BLOCKED_LOOKS = 10
_BLOCKED = (
    "A Loop is waiting for its own address without an await, which blocks the event loop that must "
    "answer. Use an async client, or run the agent with `await asyncio.to_thread(agent, url)` or "
    "asyncio.create_subprocess_exec."
)


class Server:
    """It listens on loopback. An address is a path there that cannot be guessed."""

    def __init__(self, model_name: str, temperature: float) -> None:
        self._model_name, self._temperature = model_name, temperature
        self._addresses: dict[str, Address] = {}
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._port = self._socket.getsockname()[1]
        self._loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def serving(self, address: Address) -> Iterator[str]:
        self._addresses[address.secret] = address
        try:
            yield f"http://127.0.0.1:{self._port}/{address.secret}/v1"
        finally:
            del self._addresses[address.secret]

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        app = web.Application(client_max_size=_MOST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1
        )
        await runner.setup()
        await web.SockSite(runner, self._socket, backlog=4096).start()
        await self._closed.wait()
        await runner.cleanup()

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        secret, _, path = http.match_info["path"].partition("/")
        try:
            if not (address := self._addresses.get(secret)):
                raise Refusal(CLOSED, status=404)
            if (http.method, path) == ("GET", "v1/models"):
                return _response(model_list(self._model_name))
            if (http.method, path) != ("POST", "v1/chat/completions"):
                raise Refusal(
                    f"{http.method} /{path} is not served here. There are only POST "
                    "/v1/chat/completions and GET /v1/models.",
                    status=404,
                )
            request = read_request(await _body_of(http, address), self._temperature)
            async with contextlib.aclosing(_answer(address, request)) as parts:
                if request.query.stream:
                    return await _stream(http, parts)
                (whole,) = [x async for x in parts]
                return _response(whole)
        except Refusal as refusal:
            return _response(error_body(refusal), refusal.status)


def _response(body: Json, status: int = 200) -> web.Response:
    response = web.json_response(body, status=status)
    response.force_close()  # Agents seldom close their clients, and there is one for each episode.
    return response


async def _body_of(http: web.Request, address: Address) -> bytes:
    address.unread += 1
    try:
        return await http.read()
    except web.HTTPRequestEntityTooLarge:
        reason = f"The request has more than {_MOST_BYTES:,} bytes. Shorten its messages."
        raise Refusal(reason, "messages", "context_length_exceeded") from None
    finally:
        address.unread -= 1


async def _stream(http: web.Request, chunks: AsyncIterator[Json]) -> web.StreamResponse:
    """The headers wait for the first chunk, so that a refusal still has its HTTP status."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    response.force_close()

    async def write(data: str) -> None:
        await response.prepare(http)
        await response.write(f"data: {data}\n\n".encode())

    with contextlib.suppress(ConnectionError):  # The client has gone.
        try:
            async for chunk in chunks:
                await write(json.dumps(chunk))
            await write("[DONE]")
        except Refusal as refusal:
            if not response.prepared:
                raise
            await write(json.dumps(error_body(refusal)))
    return response


async def _answer(address: Address, request: Request) -> AsyncGenerator[Json, None]:
    """Have the Loops' event loop answer the request, and yield the parts of its answer."""
    loop, parts = asyncio.get_running_loop(), asyncio.Queue[list[Json] | Refusal | None]()

    def send(part: list[Json] | Refusal | None) -> None:
        loop.call_soon_threadsafe(parts.put_nowait, part)

    address.submit(request, send)
    try:
        part = await _first_part(address, parts)
        while isinstance(part, list):
            for each in part:
                yield each
            part = await parts.get()
    except BaseException:
        address.withdraw(send)
        raise
    if part:
        raise part


async def _first_part(address: Address, parts: asyncio.Queue[T]) -> T:
    """The event loop sends a first part at once, unless it is busy or waits for this answer."""
    blocked_looks, earlier = 0, set[FrameType]()
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_PER_LOOK):
                return await parts.get()
        frame = sys._current_frames()[address.thread]
        # HTTP libraries name their `request`. For any other wait, the time has to tell.
        asking = {
            x
            for x, _ in traceback.walk_stack(frame)
            if address.secret in str(getattr(x.f_locals.get("request"), "url", ""))
        }
        blocked_looks += asyncio.current_task(address.loop) is address.owner
        if blocked_looks == _MOST_BLOCKED_LOOKS or asking & earlier:
            address.failure = RuntimeError(_BLOCKED)
            raise Refusal(_BLOCKED)
        earlier = asking  # One look may catch an async client as it passes.

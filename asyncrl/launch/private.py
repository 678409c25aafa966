"""Parts that only one task can call, in its own process. Each is built at its first call."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from asyncrl.launch.part import Host, Part, failed
from asyncrl.rpc.client import Client
from asyncrl.rpc.tasks import cancel, until_done
from asyncrl.rpc.transport import Connection, InProcess, Send


class _OnDemand(InProcess):
    def __init__(self, parts: Sequence[Part], threaded: bool) -> None:
        super().__init__()
        self._parts, self._threaded = {part.name: part for part in parts}, threaded
        self.hosts: list[Host] = []
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def connect(self, name: str, on_reply: Send, on_lost: Callable[[], None]) -> Connection:
        def watch(future: asyncio.Future[Any]) -> None:
            if not future.cancelled() and (error := future.exception()) and not self.failure.done():
                self.failure.set_exception(failed(name, error))

        if part := self._parts.pop(name, None):
            self.hosts.append(host := Host(part, self, threaded=self._threaded))
            host.work.add_done_callback(watch)
            host.failure.add_done_callback(watch)
        return super().connect(name, on_reply, on_lost)


async def with_private(parts: Sequence[Part], work: Awaitable[Any], *, threaded: bool) -> Any:
    """The result of `work`, whose handles reach these parts and no others."""
    transport = _OnDemand(parts, threaded)
    with Client(transport):
        try:
            return await until_done(work, transport.failure)
        finally:
            await cancel(*(host.work for host in transport.hosts))
            for host in transport.hosts:
                await host.close()

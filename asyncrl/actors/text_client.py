"""What the Loops of one process share when their model is a language model."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from asyncrl.actors.endpoint.address import Address
from asyncrl.actors.endpoint.threads import ThreadPerCall
from asyncrl.actors.publication import Publication
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.extras import require
from asyncrl.models.chat_template import Message
from asyncrl.models.completer import Draft, Earlier, Prompt, Query
from asyncrl.models.generator import Turn
from asyncrl.models.model import ModelSpec
from asyncrl.rpc.tasks import persistently

if TYPE_CHECKING:
    from asyncrl.actors.endpoint.server import Server


class TextClient:
    """Takes the place of an `InferenceClient`. `model` is a `Completer`, or its server's handle."""

    compile_seconds = 0.0

    def __init__(self, model: Any, spec: ModelSpec, stopwatch: Stopwatch) -> None:
        self.idle_crashes = 0
        """How many agents have raised before any reply, since the last one that got a reply."""
        self._model, self._spec, self._stopwatch = model, spec, stopwatch
        self._warnings: dict[str, set[str]] = defaultdict(set)
        self._server: Server | None = None

    def warn(self, warning: str, topic: str | None = None, most: int = 1) -> None:
        """The Loops of a process share this client, and between them give `most` on a topic."""
        given = self._warnings[topic or warning]
        if len(given) < most and warning not in given:
            given.add(warning)
            print(f"warning: {warning}", file=sys.stderr)

    def serving(self, address: Address) -> AbstractContextManager[str]:
        """Gives the address's URL. The first one starts the HTTP server."""
        if not self._server:
            require("aiohttp", "agent.endpoint")
            from asyncrl.actors.endpoint.server import Server

            self._server = Server(str(self._spec.config.pretrained), self._spec.algo.temperature)
            asyncio.get_running_loop().set_default_executor(ThreadPerCall())
        return self._server.serving(address)

    def close(self) -> None:
        if self._server:
            self._server.close()

    async def receive(self, news: Publication) -> None:
        await persistently(self._model.wait_for, news.version)

    async def reply(self, tokens: list[int], messages: list[Message]) -> Turn:
        return await self._ask(self._model.reply, tokens, messages)

    async def prompt_for(self, query: Query, earlier: Earlier | None) -> Prompt:
        return await self._ask(self._model.prompt_for, query, earlier)

    async def go_on(self, query: Query, prompt: list[int], draft: Draft) -> Draft:
        self.idle_crashes = 0
        query = query._replace(messages=[])  # They are in the prompt, and need not travel again.
        return await self._ask(self._model.go_on, query, prompt, draft)

    async def _ask(self, method: Callable[..., Awaitable[Any]], *args: object) -> Any:
        self._stopwatch.wait("inference")
        try:
            return await persistently(method, *args)
        finally:
            self._stopwatch.wait("inference", -1)

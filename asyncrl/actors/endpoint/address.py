"""One episode's address, as its Loop's event loop sees it: it gets replies, and notes the calls."""

import asyncio
import contextvars
import secrets
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from asyncrl.actors.endpoint.calls import Call, find_parent
from asyncrl.actors.endpoint.requests import Refusal, Request
from asyncrl.actors.endpoint.responses import Completion, Json
from asyncrl.models.completer import Draft, Earlier, Prompt, Query
from asyncrl.rpc.tasks import together

Send = Callable[[list[Json] | Refusal | None], None]
"""Passes on parts of an answer, or else an error. None follows the last part."""

CLOSED = "This address is unknown, or its episode has ended."


class Model(Protocol):
    async def prompt_for(self, query: Query, earlier: Earlier | None) -> Prompt: ...

    async def go_on(self, query: Query, prompt: list[int], draft: Draft) -> Draft: ...


@dataclass
class CallLog:
    """What all the addresses of one episode have been asked."""

    most: int
    """How many replies the episode may ask for."""
    calls: list[Call] = field(default_factory=list)
    asked: int = 0
    observed: int = 0
    """How many of the calls came before the latest `observe`. Only those are trained on."""


class Address:
    """Make it in the episode's task. The server's thread calls `submit` and `withdraw`."""

    def __init__(
        self, model: Model, log: CallLog, off_the_clock: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.secret = secrets.token_urlsafe(24)
        self.loop, self.owner = asyncio.get_running_loop(), asyncio.current_task()
        self.thread = threading.get_ident()
        self.left_open = False
        """Whether the agent hung up on a request, or still had one open at the address's end."""
        self.unread = 0
        """How many requests have yet to send their bodies. The server's thread counts these."""
        self.overflow: tuple[int, Query] | None = None
        """The latest request's tokens and query, if it was refused for its length or its number."""
        self.failure: Exception | None = None
        """An error that is not the agent's own, and that must end the run."""
        self._model, self._log, self._off_the_clock = model, log, off_the_clock
        self._context = contextvars.copy_context()
        self._tasks: dict[Send, asyncio.Task[None]] = {}
        self._closed = False

    def submit(self, request: Request, send: Send) -> None:
        self.loop.call_soon_threadsafe(self._start, request, send)

    def withdraw(self, send: Send) -> None:
        """The client has gone, so it will not see the rest of that answer."""
        self.loop.call_soon_threadsafe(self._cancel, send)

    def close(self) -> list[asyncio.Task[None]]:
        """Cancel the requests in hand, and give their tasks."""
        self._closed, tasks = True, list(self._tasks.values())
        self.left_open |= bool(self.unread)
        for send in list(self._tasks):
            send(Refusal(CLOSED, status=404))
            self._cancel(send)
        return tasks

    def _start(self, request: Request, send: Send) -> None:
        if self._closed or self.failure:
            send(Refusal(CLOSED, status=404))
            return
        work = self._answer(request, send)
        self._tasks[send] = self.loop.create_task(work, context=self._context.copy())

    def _cancel(self, send: Send) -> None:
        if task := self._tasks.pop(send, None):
            self.left_open = True
            task.cancel()

    async def _answer(self, request: Request, send: Send) -> None:
        send([])  # The server now knows that the event loop is not blocked.
        try:
            await self._complete(request, send)
            send(None)
        except Refusal as refusal:
            send(refusal)
        except Exception as error:
            self.failure = error
            send(Refusal(f"The model failed: {error}", status=500))
        self._tasks.pop(send, None)

    async def _complete(self, request: Request, send: Send) -> None:
        query, log = request.query, self._log
        log.asked += request.choices
        self.overflow = None
        if log.asked > log.most:
            self.overflow = 0, query
            reason = f"This episode has asked for more than algo.max_calls={log.most} replies."
            raise Refusal(reason, code="too_many_calls")
        with self._off_the_clock():
            parent = find_parent(log.calls, query)
            prompt = await self._model.prompt_for(query, parent.as_earlier() if parent else None)
            self._check(prompt, query)
            completion = Completion(request, len(prompt.tokens))
            calls = [
                Call(query, prompt.tokens, parent if prompt.extends else None, Draft([], []))
                for _ in range(request.choices)
            ]
            await together(*(self._sample(x, i, completion, send) for i, x in enumerate(calls)))
        if not query.stream:
            log.calls += calls
        last = [x for i, call in enumerate(calls) for x in completion.update(i, call.draft)]
        send(last + completion.finish())

    def _check(self, prompt: Prompt, query: Query) -> None:
        if prompt.refusal:
            param, reason = prompt.refusal
            raise Refusal(reason, param, "unsupported_value")
        if prompt.room <= 0:
            self.overflow = (length := len(prompt.tokens)), query
            raise Refusal(
                f"This model's maximum context length is {length + prompt.room} tokens, by "
                f"algo.max_tokens or its own limit. The messages have {length} tokens, which "
                "leaves no room for a reply. Shorten them.",
                "messages",
                "context_length_exceeded",
            )

    async def _sample(self, call: Call, choice: int, completion: Completion, send: Send) -> None:
        while not call.draft.finish_reason:
            is_first = not call.draft.tokens
            call.draft = await self._model.go_on(call.query, call.prompt, call.draft)
            if is_first and call.query.stream:  # The agent may act on a part, and then hang up.
                self._log.calls.append(call)
            if not call.draft.finish_reason:
                send(completion.update(choice, call.draft))

"""The model's side of a chat completion: it makes the prompt, samples, and reads the reply.

It keeps nothing between two calls, so a caller can repeat any call to a new server, or just leave.
"""

import bisect
import contextlib
import functools
from typing import NamedTuple

from asyncrl.models.chat_template import Message, Tool
from asyncrl.models.generator import Generator
from asyncrl.models.reply_parser import Parsed, ReplyParser
from asyncrl.rpc.codec import record

_FIRST_PIECE = 8
"""A reply that is streamed, or that may have to stop early, is sampled in pieces. Each has this
many tokens, or half as many as the reply has so far."""


@record
class Query(NamedTuple):
    """What a chat completion asks of the model."""

    messages: list[Message]
    tools: list[Tool]
    stop: list[str]
    max_tokens: int | None
    one_call: bool
    """Whether the reply ends at its first tool call."""
    stream: bool
    spelled: bool
    """Whether the caller wants the text of each token."""


@record
class Earlier(NamedTuple):
    """The prompt and the reply of a call that a query goes on from."""

    tokens: list[int]
    length: int
    """How many of the query's messages those tokens hold."""


@record
class Prompt(NamedTuple):
    tokens: list[int]
    extends: bool = False
    """Whether it starts with the earlier tokens."""
    room: int = 0
    """The most tokens that the run's limits leave for a reply."""
    refusal: tuple[str, str] | None = None
    """The parameter that the model cannot be given, and why."""


@record
class Draft(NamedTuple):
    """A reply as far as it has been sampled."""

    tokens: list[int]
    log_probs: list[float]
    content: str = ""
    """Until the reply is finished, only the text that no later token can change."""
    reasoning: str = ""
    calls: tuple[Message, ...] = ()
    finish_reason: str | None = None
    withheld: str = ""
    """The end of the sampled text, from a stop string on, which the caller is not shown."""
    spelling: tuple[str, ...] = ()


class Completer(Generator):
    """A `Generator` that also answers chat completions."""

    async def prompt_for(self, query: Query, earlier: Earlier | None) -> Prompt:
        if query.tools and not self._parser.reads_calls:
            reason = (
                "transformers has no parser for this model's tool calls. Give its tokenizer a "
                "response_template, or set model.template_kwargs.chat_template to another template."
            )
            return Prompt([], refusal=("tools", reason))
        chat, messages = self._model.chat, query.messages
        if earlier:
            calls, new = (
                messages[earlier.length - 1].get("tool_calls", []),
                messages[earlier.length :],
            )
            with contextlib.suppress(ValueError):  # The template may still render them all anew.
                tokens = chat.completion_prompt(earlier.tokens, new, query.tools, calls)
                return Prompt(tokens, extends=True, room=self._room_after(tokens))
        try:
            tokens = chat.completion_prompt([], messages, query.tools, [])
        except ValueError as error:
            return Prompt([], refusal=("messages", str(error)))
        return Prompt(tokens, room=self._room_after(tokens))

    async def go_on(self, query: Query, prompt: list[int], draft: Draft) -> Draft:
        """Sample the rest of the reply, or its next piece."""
        room = self._room_after(prompt)
        limit, had = min(room, query.max_tokens or room), len(draft.tokens)
        in_pieces = query.stream or query.stop or query.one_call
        piece = max(_FIRST_PIECE, had // 2) if in_pieces else limit
        more = await self._sample(prompt + draft.tokens, min(piece, limit - had))
        tokens, log_probs = draft.tokens + more.tokens, draft.log_probs + more.log_probs

        def stops_at(length: int) -> bool:
            return self._must_stop(query, prompt, tokens[:length])

        if stopped := stops_at(len(tokens)):
            # Later tokens change nothing that the caller sees, so they are not trained on.
            length = bisect.bisect_left(range(len(tokens)), True, lo=had + 1, key=stops_at)
            tokens, log_probs = tokens[:length], log_probs[:length]
        draft = Draft(tokens, log_probs)
        if stopped or tokens[-1] in self._model.chat.ends:
            return self._finished(query, prompt, draft, "stop")
        if len(tokens) == limit:
            return self._finished(query, prompt, draft, "length")
        return draft._replace(content=self._settled(query, prompt, tokens) if query.stream else "")

    @functools.cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self._model)

    def _must_stop(self, query: Query, prompt: list[int], tokens: list[int]) -> bool:
        if not (query.stop or query.one_call):
            return False
        text = self._model.chat.text(tokens)
        if any(x in text for x in query.stop):
            return True
        return query.one_call and bool(self._parser.parse(text, None, prompt, query.tools).calls)

    def _settled(self, query: Query, prompt: list[int], tokens: list[int]) -> str:
        """The text that the finished reply's content is sure to start with."""
        text = self._model.chat.text(tokens).rstrip("\N{REPLACEMENT CHARACTER}")
        text = text[: max(len(text) + 1 - max(map(len, query.stop), default=1), 0)]
        content = self._parser.parse(text, None, prompt, query.tools).content
        # If a later call is malformed, the content will be the whole text.
        return content.rstrip() if text.startswith(content) else ""

    def _finished(self, query: Query, prompt: list[int], draft: Draft, reason: str) -> Draft:
        tokenizer, whole = self._model.tokenizer, self._model.chat.text(draft.tokens)
        place = min((whole.index(x) for x in query.stop if x in whole), default=len(whole))
        ended = draft.tokens[-1] in self._model.chat.ends and place == len(whole)
        end = tokenizer.decode(draft.tokens[-1:]) if ended else ""
        parsed = self._parser.parse(whole[:place], end, prompt, query.tools)
        if parsed.calls and reason == "length":  # A call that was cut off may seem to be whole.
            closed = self._parser.parse(whole, None, prompt, query.tools).calls
            parsed = parsed if parsed.calls == closed else Parsed(whole)
        return draft._replace(
            content=parsed.content,
            reasoning=parsed.reasoning,
            calls=parsed.calls[:1] if query.one_call else parsed.calls,
            finish_reason="tool_calls" if parsed.calls and reason == "stop" else reason,
            withheld=whole[place:],
            spelling=tuple(tokenizer.decode([x]) for x in draft.tokens) if query.spelled else (),
        )

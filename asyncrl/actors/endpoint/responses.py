"""Writes the answer to a chat completion's request in OpenAI's format, whole or in chunks."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from asyncrl.actors.endpoint.requests import Refusal, Request
from asyncrl.models.completer import Draft

Json = dict[str, Any]


class Completion:
    """One request's answer, which has a reply for each of its choices."""

    def __init__(self, request: Request, prompt_tokens: int) -> None:
        self._request, self._prompt_tokens = request, prompt_tokens
        self._drafts: dict[int, Draft] = {}
        self._streamed: dict[int, str] = {}
        """The content of each choice that is already in chunks."""
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if request.query.stream else "chat.completion",
            "created": int(time.time()),
            "model": request.model,
        }

    def update(self, choice: int, draft: Draft) -> list[Json]:
        """Take in a longer draft of that choice, and give the chunks to stream for it."""
        self._drafts[choice] = draft
        chunks = self._choice_chunks(choice, draft) if self._request.query.stream else ()
        return [self._head | {"choices": [{"index": choice} | x]} for x in chunks]

    def finish(self) -> list[Json]:
        """The whole answer, or else the chunks that end the stream."""
        sampled = sum(len(x.tokens) for x in self._drafts.values())
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": sampled,
            "total_tokens": self._prompt_tokens + sampled,
        }
        if self._request.query.stream:
            last = self._head | {"choices": [], "usage": usage}
            return [last] if self._request.streams_usage else []
        choices = [
            {"index": choice, "message": _message(draft)} | _ending(draft)
            for choice, draft in sorted(self._drafts.items())
        ]
        return [self._head | {"choices": choices, "usage": usage}]

    def _choice_chunks(self, choice: int, draft: Draft) -> Iterator[Json]:
        if choice not in self._streamed:
            self._streamed[choice] = ""
            yield {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        if text := draft.content[len(self._streamed[choice]) :]:
            self._streamed[choice] = draft.content
            yield {"delta": {"content": text}, "finish_reason": None}
        if not draft.finish_reason:
            return
        if draft.reasoning:
            yield {"delta": {"reasoning_content": draft.reasoning}, "finish_reason": None}
        for index, call in enumerate(_tool_calls(draft)):
            yield {"delta": {"tool_calls": [{"index": index} | call]}, "finish_reason": None}
        yield {"delta": {}} | _ending(draft)


def error_body(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    details = {"param": refusal.param, "code": refusal.code}
    return {"error": {"message": refusal.message, "type": kind} | details}


def model_list(name: str) -> Json:
    model = {"id": name, "object": "model", "created": 0, "owned_by": "asyncrl"}
    return {"object": "list", "data": [model]}


def _message(draft: Draft) -> Json:
    message: Json = {"role": "assistant", "content": draft.content, "refusal": None}
    if draft.reasoning:
        message["reasoning_content"] = draft.reasoning
    if draft.calls:
        message |= {"content": draft.content or None, "tool_calls": _tool_calls(draft)}
    return message


def _tool_calls(draft: Draft) -> list[Json]:
    return [
        {
            "id": secrets.token_hex(5)[:9],  # Mistral's templates refuse any other length.
            "type": "function",
            "function": x | {"arguments": json.dumps(x["arguments"], ensure_ascii=False)},
        }
        for x in draft.calls
    ]


def _ending(draft: Draft) -> Json:
    tokens: list[Json] = [
        {"token": text, "logprob": log_prob, "bytes": None, "top_logprobs": []}
        for text, log_prob in zip(draft.spelling, draft.log_probs, strict=False)
    ]
    logprobs = {"content": tokens, "refusal": None} if tokens else None
    return {"finish_reason": draft.finish_reason, "logprobs": logprobs}

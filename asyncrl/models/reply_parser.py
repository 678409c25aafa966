"""Reads a reply's text, reasoning and tool calls, with the response parser of transformers."""

import contextlib
import json
from typing import Any, NamedTuple

from asyncrl import internals
from asyncrl.extras import require
from asyncrl.models.chat_template import Message, Tool
from asyncrl.models.language_model import LanguageModel
from asyncrl.models.tool_format import TAGGED_JSON, writes_calls

_REASONING = "reasoning_content", "thinking", "reasoning"
"""What response templates call a model's reasoning."""
_SAMPLE = {"name": "find", "arguments": {"key": "a"}}


class Parsed(NamedTuple):
    content: str
    reasoning: str = ""
    calls: tuple[Message, ...] = ()
    """Each has a `name`, and a dict of `arguments`."""


class ReplyParser:
    def __init__(self, model: LanguageModel) -> None:
        self._tokenizer = model.tokenizer
        own = internals.response_template_of(model.tokenizer, model.network.config)
        source = model.chat.template.source_for(tools=True)
        has_own = bool(own) and "tool_calls" in own["fields"]
        self._template = own if has_own else TAGGED_JSON
        self.reads_calls = has_own or not writes_calls(source) or self._reads_sample(source)
        """Whether it can read tool calls in the form that the chat template gives them."""

    def parse(self, text: str, end: str | None, prompt: list[int], tools: list[Tool]) -> Parsed:
        """A reply that is malformed comes back as plain text.

        `end` is the text of the token that ended the reply. If it is None, more may follow, so
        anything that could be the start of a tag is held back.
        """
        if not tools and self._template is TAGGED_JSON:
            return Parsed(text)
        prefix = "" if self._template is TAGGED_JSON else prompt
        parser = self._tokenizer.get_response_parser(self._template, prefix=prefix, tools=tools)
        try:
            events = parser.feed(text + (end or ""))
            events += [] if end is None else parser.finalize()[1]
        except Exception:  # The parser of each format has errors of its own.
            return Parsed(text)
        parsed = _collect(events, end or "")
        if not all(_fits(call, tools) for call in parsed.calls):
            return Parsed(text)
        if parsed.calls or parsed.reasoning or end is None:
            return parsed
        return Parsed(text)

    def _reads_sample(self, source: str) -> bool:
        call = {"id": "123456789", "type": "function", "function": _SAMPLE}
        asked = {"role": "user", "content": "?"}
        messages = [asked, {"role": "assistant", "content": "", "tool_calls": [call]}]
        with contextlib.suppress(Exception):  # A template can raise anything.
            text = self._tokenizer.apply_chat_template(
                messages, chat_template=source, tokenize=False
            )
            return self.parse(text, "", [], [{"function": _SAMPLE}]).calls == (_SAMPLE,)
        return False


def _collect(events: list[dict[str, Any]], end: str) -> Parsed:
    def text_of(*fields: str) -> str:
        chunks = (x for x in events if x["type"] == "region_chunk" and x["field"] in fields)
        return "".join(x["text"] for x in chunks).removesuffix(end).strip()

    calls = []
    for event in events:
        if event["type"] == "region_close" and event["field"] == "tool_calls":
            found = event["value"]
            calls += found if isinstance(found, list) else [found]
    return Parsed(text_of("content"), text_of(*_REASONING), tuple(map(_function_of, calls)))


def _function_of(call: object) -> Message:
    """The call's name and arguments. Either is None if the model did not write it properly."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return {"name": None, "arguments": None}
    given, arguments = function.get("arguments"), None
    with contextlib.suppress(ValueError, TypeError):
        given = json.loads(given) if isinstance(given, str) else given
        # Python reads more than a client could: NaN, or half of a surrogate pair.
        arguments = json.loads(json.dumps(given, ensure_ascii=False, allow_nan=False).encode())
    return {"name": function.get("name"), "arguments": arguments}


def _fits(call: Message, tools: list[Tool]) -> bool:
    """Whether the call is to one of the tools, with arguments that a `strict` one allows."""
    named = [x["function"] for x in tools if x["function"]["name"] == call["name"]]
    if not (named and isinstance(call["arguments"], dict)):
        return False
    if not named[0].get("strict"):
        return True
    validator = require("jsonschema", "A strict tool").Draft202012Validator
    # With an empty registry, a schema's references are never fetched from the network.
    registry = require("referencing", "A strict tool").Registry()
    return validator(named[0].get("parameters", {}), registry=registry).is_valid(call["arguments"])

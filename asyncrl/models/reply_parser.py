"""Reads a reply's text, reasoning and tool calls, with the response parser of transformers."""

import contextlib
import functools
import json
import os.path
from typing import Any, NamedTuple

from asyncrl import internals
from asyncrl.extras import require
from asyncrl.models.chat_template import Message, Tool
from asyncrl.models.language_model import LanguageModel
from asyncrl.models.tool_format import TAGGED_JSON, with_tools

_REASONING = "reasoning_content", "thinking", "reasoning"
"""What response templates call a model's reasoning."""
_SAMPLE_CALL = {"name": "find", "arguments": {"key": "a"}}
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "find",
        "description": "Finds.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}


class Parsed(NamedTuple):
    content: str
    reasoning: str = ""
    calls: tuple[Message, ...] = ()
    """Each has a `name`, and a dict of `arguments`."""


class ReplyParser:
    def __init__(self, model: LanguageModel) -> None:
        self._tokenizer = model.tokenizer
        source = with_tools(model.chat.template.source_for(tools=True))
        own = internals.response_template_of(model.tokenizer, model.network.config)
        if own is model.tokenizer.response_template and own and "tool_calls" in own["fields"]:
            fitting = [own]
        else:  # transformers goes by the architecture, which does not decide the chat template.
            fitting = [x for x in (own, TAGGED_JSON) if x and self._reads_sample(x, source)]
        self._template = fitting[0] if fitting else TAGGED_JSON
        self.reads_calls = bool(fitting)
        """Whether it can read tool calls in the form that the chat template gives them."""

    def parse(self, text: str, end: str | None, prompt: list[int], tools: list[Tool]) -> Parsed:
        """A reply that is malformed comes back as plain text.

        `end` is the text of the token that ended the reply. If it is None, more may follow, so
        anything that could be the start of a tag is held back.
        """
        if not tools and self._template is TAGGED_JSON:
            return Parsed(text)
        prefix = "" if self._template is TAGGED_JSON else prompt
        try:
            parser = self._tokenizer.get_response_parser(self._template, prefix=prefix, tools=tools)
            events = parser.feed(text + (end or ""))
            events += [] if end is None else parser.finalize()[1]
        except Exception:  # The parser of each format has errors of its own.
            return Parsed(text)
        parsed = _collect(events, end or "")
        if not all(_fits(call, tools) for call in parsed.calls):
            return Parsed(text)
        if parsed.calls or any(x["field"] in _REASONING for x in events) or end is None:
            return parsed
        return Parsed(text)

    def _reads_sample(self, template: dict[str, Any], source: str) -> bool:
        """Whether that response template reads a call as that chat template writes it."""
        call = {"id": "123456789", "type": "function", "function": _SAMPLE_CALL}
        asked = {"role": "user", "content": "?"}
        answered = {"role": "assistant", "content": "", "tool_calls": [call]}
        options = {"tools": [_SAMPLE_TOOL], "chat_template": source, "tokenize": False}
        render = functools.partial(self._tokenizer.apply_chat_template, **options)
        with contextlib.suppress(Exception):  # A template can raise anything.
            whole = render([asked, answered])
            header = render([asked], add_generation_prompt=True)
            prompt = os.path.commonprefix([header, whole])  # noqa: RUF071
            parser = self._tokenizer.get_response_parser(template, prefix=prompt)
            events = parser.feed(whole[len(prompt) :]) + parser.finalize()[1]
            return _collect(events, "").calls == (_SAMPLE_CALL,)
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

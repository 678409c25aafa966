"""Reads the body of a chat completion's request. Each parameter is honoured, or refused by name."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from asyncrl.extras import require
from asyncrl.models.chat_template import Message, Tool
from asyncrl.models.completer import Query

T = TypeVar("T")
_Positive = Annotated[int, msgspec.Meta(ge=1)]
_Text = Annotated[str, msgspec.Meta(min_length=1)]

_OTHER_SAMPLING = "The model must be trained on the distribution that its replies came from."
_FORCED = "Forcing a reply's form would change the distribution that the model is trained on."
_ONLY_VALUES: dict[str, tuple[list[object], str]] = {
    "top_p": ([1], _OTHER_SAMPLING),
    "frequency_penalty": ([0], _OTHER_SAMPLING),
    "presence_penalty": ([0], _OTHER_SAMPLING),
    "logit_bias": ([{}], _OTHER_SAMPLING),
    "seed": ([], "The episodes of a group must get different replies."),
    "tool_choice": (["auto", "none"], _FORCED),
    "response_format": ([{"type": "text"}], _FORCED),
    "top_logprobs": ([0], "Only the sampled token's log-probability is kept."),
    "modalities": ([["text"]], "The model writes only text."),
    "store": ([False], "Completions cannot be fetched again."),
    "functions": ([], "Give the functions as tools."),
}
"""The values that can be honoured for each of these parameters, and why no others can."""
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"}
"""These change no reply at OpenAI either."""


@dataclass(eq=False)
class Refusal(Exception):
    """An error that the client gets in OpenAI's format."""

    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400

    def __str__(self) -> str:
        return self.message


class Request(NamedTuple):
    query: Query
    model: str
    """Any name is taken for the model that is being trained."""
    choices: int
    streams_usage: bool


class _StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    include_obfuscation: Literal[False, None] = None


class _Function(msgspec.Struct, forbid_unknown_fields=True):
    name: _Text
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["function"]
    function: _Function


class _Called(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any]


class _Call(msgspec.Struct):
    function: _Called
    id: str = ""
    type: Literal["function"] = "function"


class _Part(msgspec.Struct):
    type: Literal["text"]
    text: str


def read_request(body: bytes, temperature: float) -> Request:
    """`temperature` is the one that the run samples and trains with."""
    try:
        given = _without_nulls(msgspec.json.decode(body, type=dict[str, Any]))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(f"The request's body must be a JSON object: {error}.") from None

    def take(name: str, kind: Any, default: Any = None) -> Any:
        return _checked(given.pop(name), kind, name) if name in given else default

    uses_tools = given.get("tool_choice") != "none"
    reason = f"The run has algo.temperature={temperature:g}. {_OTHER_SAMPLING}"
    for name, (values, why) in (_ONLY_VALUES | {"temperature": ([temperature], reason)}).items():
        if name in given and (value := given.pop(name)) not in values:
            others = "".join(f", or set it to {json.dumps(x)}" for x in values)
            found = f"{name}={json.dumps(value):.80}"
            raise Refusal(
                f"{found} is not supported. {why} Leave it out{others}.", name, "unsupported_value"
            )
    tools = [_tool(x, f"tools[{i}]") for i, x in enumerate(take("tools", list, []))]
    limits = [take(name, _Positive) for name in ("max_tokens", "max_completion_tokens")]
    stop = take("stop", _Text | list[_Text], [])
    query = Query(
        messages=_messages(take("messages", list[dict[str, Any]], [])),
        tools=tools if uses_tools else [],
        stop=[stop] if isinstance(stop, str) else stop,
        max_tokens=min(filter(None, limits), default=None),
        one_call=not take("parallel_tool_calls", bool, True) and uses_tools and bool(tools),
        stream=take("stream", bool, False),
        spelled=take("logprobs", bool, False),
    )
    request = Request(
        query,
        model=take("model", str, ""),
        choices=take("n", Annotated[int, msgspec.Meta(ge=1, le=128)], 1),
        streams_usage=bool(take("stream_options", _StreamOptions, _StreamOptions()).include_usage),
    )
    for name in sorted(given.keys() - _LABELS):
        raise Refusal(f"{name} is not supported. Leave it out.", name, "unsupported_parameter")
    return request


def _checked(value: object, kind: type[T], param: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        name = param.partition("[")[0]
        raise Refusal(f"{param} is not valid here: {error}.", name, "invalid_value") from None


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in values.items() if x is not None}


def _tool(given: Tool, param: str) -> Tool:
    function = _checked(given, _Tool, param).function
    if function.strict:
        jsonschema = require("jsonschema", "A strict tool")
        try:
            jsonschema.Draft202012Validator.check_schema(function.parameters or {})
        except jsonschema.SchemaError as error:
            reason = f"The parameters of {param} are not a JSON schema: {error.message}."
            raise Refusal(reason, "tools", "invalid_value") from None
        _check_references(function.parameters or {}, param)
    return given | {"function": _without_nulls(given["function"])}


def _check_references(schema: dict[str, Any], param: str) -> None:
    """A validator would follow a `$ref` only once the model had written that argument."""
    from referencing import Registry, exceptions, jsonschema

    root = jsonschema.DRAFT202012.create_resource(schema)
    unchecked = [(root, Registry().resolver_with_root(root))]
    while unchecked:
        part, resolver = unchecked.pop()
        unchecked += [(x, resolver.in_subresource(x)) for x in part.subresources()]
        if isinstance(part.contents, dict) and (reference := part.contents.get("$ref")):
            try:
                resolver.lookup(reference)
            except exceptions.Unresolvable:
                reason = f"The parameters of {param} refer to {reference}, which they do not hold."
                raise Refusal(reason, "tools", "invalid_value") from None


def _messages(given: list[Message]) -> list[Message]:
    """The messages as chat templates read them. Each has text as its content."""
    if not given:
        raise Refusal("messages must have at least one message.", "messages", "invalid_value")
    messages, tool_names = [], dict[str, str]()
    for place, whole in enumerate(given):
        param = f"messages[{place}]"
        message = {key: x for key, x in whole.items() if x is not None and x != []}
        roles: Any = Literal["system", "developer", "user", "assistant", "tool"]
        if _checked(message.get("role"), roles, f"{param}.role") == "developer":
            message["role"] = "system"
        message["content"] = _text(message.get("content", ""), f"{param}.content")
        if "tool_calls" in message:
            calls = _checked(message["tool_calls"], list[_Call], f"{param}.tool_calls")
            message["tool_calls"] = [_call(x, f"{param}.tool_calls") for x in calls]
            tool_names |= {x.id: x.function.name for x in calls}
        if message["role"] == "tool":
            answered = _checked(message.get("tool_call_id", ""), str, f"{param}.tool_call_id")
            message = (
                {"name": tool_names[answered]} | message if answered in tool_names else message
            )
        messages.append(message)
    return messages


def _text(content: object, param: str) -> str:
    if isinstance(content, str):
        return content
    return "".join(x.text for x in _checked(content, list[_Part], param))


def _call(call: _Call, param: str) -> Message:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
        except msgspec.DecodeError as error:
            reason = f"The arguments in {param} must be a JSON object: {error}."
            raise Refusal(reason, "messages", "invalid_value") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}

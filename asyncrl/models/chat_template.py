"""Renders chat messages as text with a tokenizer's template, for `Chat` to tokenise. Templates
silently skip what they do not expect, so each rendering is checked for what it has left out."""

import copy
import functools
import re
import sys
import uuid
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from asyncrl.models.tool_format import with_tools

Message = dict[str, Any]
Tool = dict[str, Any]
"""A function that the model may call, in the form of OpenAI's `tools`."""

MARK = uuid.uuid4().hex
"""Stands in for text that the template or the tokenizer must not see."""

_REPLY = f"{MARK}."
_EARLIER = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
"""Stands in for the turns that are already tokens."""
_LABELS = {"role", "content", "name", "tool_call_id"}
"""Most templates tell tools apart by their order, and so leave out the last two."""
_PLAIN_TEXT = "{% for message in messages %}{{ message.content }}{% endfor %}"


class ChatTemplate:
    """A tokenizer with no template has its messages joined as plain text."""

    def __init__(self, tokenizer: Any, kwargs: dict[str, object]) -> None:
        self._tokenizer, self._kwargs = tokenizer, dict(kwargs)
        self._chosen = self._kwargs.pop("chat_template", None)
        self.exists = bool(self._chosen or tokenizer.chat_template)
        self._source = self.source_for(kwargs.get("tools"))
        self._earlier: list[Message] = _EARLIER
        self._labels, self._takes_openings = _LABELS, True
        self._warned: set[str] = set()
        for key in self._kwargs:
            if not re.search(rf"\b{re.escape(key)}\b", self._source):
                self._warn(f"No chat template reads model.template_kwargs.{key}. Remove it.")

    def source_for(self, tools: object) -> str:
        """The model's own template. Some tokenizers have a second one for use with tools."""
        if not self.exists:
            return _PLAIN_TEXT
        return self._tokenizer.get_chat_template(self._chosen, tools or None)

    def for_completion(self, tools: list[Tool], latest_calls: list[Message]) -> "ChatTemplate":
        """This template as a chat completion uses it: with tools, and always for a new turn.

        `latest_calls` are the tool calls of the reply that the messages will follow.
        """
        result, own = copy.copy(self), self.source_for(tools or self._kwargs.get("tools"))
        result._source, result._takes_openings = with_tools(own), False
        result._labels = _LABELS | {"reasoning_content"}  # Templates hide old reasoning on purpose.
        if tools:
            result._kwargs = self._kwargs | {"tools": tools}
        if tools and result._source != own:
            self._warn(
                "The chat template has no place for tools or their calls, so the model gets them "
                "as JSON, with each call between <tool_call> and </tool_call>."
            )
        if latest_calls:
            # A template may look up the call that a tool's message answers, so the calls stand in.
            marked = [
                x | {"function": x["function"] | {"arguments": {"x": _REPLY}}} for x in latest_calls
            ]
            result._earlier = [
                _EARLIER[0],
                {"role": "assistant", "content": "", "tool_calls": marked},
            ]
        return result

    def has_opening(self, messages: list[Message]) -> bool:
        return self._takes_openings and has_opening(messages)

    def with_defaults(self) -> str:
        """The template's source as training used it: with a place for tools, and with training's
        keywords unless it is given others."""
        lines = (
            f"{{% set {key} = {key} if {key} is defined and {key} is not none else {value!r} %}}"
            for key, value in self._kwargs.items()
        )
        return with_tools("".join(lines) + self._source)

    def render(self, messages: list[Message], first: bool) -> str:
        """The text from the end of the latest reply, or from the start if `first`, to where the
        model is to go on. Each message's content must be text."""
        problems = []
        for form in _role_fallbacks(messages):
            try:
                text = self._render_whole(form, first)
            except Exception as error:  # A template can raise anything.
                problems.append(error)
                continue
            self._check_keys(form, first, text)
            for role in {x["role"] for x in messages} - {x["role"] for x in form}:
                self._warn(
                    f"The chat template has no place for a {role} message here, so the model gets "
                    f"it in a user message, after the line [{role}]."
                )
            return text
        roles = ", ".join(str(x["role"]) for x in messages)
        raise ValueError(
            f"The chat template cannot give the model the messages with roles {roles}: "
            f"{str(problems[0]).rstrip('.')}. Change the messages, or set "
            "model.template_kwargs.chat_template to another template."
        )

    def _render_whole(self, messages: list[Message], first: bool) -> str:
        """Render with no content lost. A first rendering with marks shows where each one goes."""
        opening = self.has_opening(messages)
        marks = {
            place: f"{MARK}[{place}]"
            for place, x in enumerate(messages)
            if x["content"] or x["role"] != "assistant" or (opening and place == len(messages) - 1)
        }
        outline = self._apply(_with_contents(messages, marks), first)
        for place, mark in marks.items():
            if mark not in outline:
                raise ValueError(f"It leaves out the {messages[place]['role']} message")
        # Hide a reply's given opening: the template might trim it, or close its <think>.
        withheld = {len(messages) - 1: marks[len(messages) - 1]} if opening else {}
        text = self._apply(_with_contents(messages, withheld), first)
        unseen = (x for x in marks if x not in withheld)
        if cut := {x: marks[x] for x in unseen if not _holds(text, messages[x]["content"])}:
            withheld |= cut
            text = self._apply(_with_contents(messages, withheld), first)
        for place, mark in withheld.items():
            content = messages[place]["content"]
            text = text.replace(_repeated_tag(outline, mark, content) + mark, mark)
            text = text.replace(mark, content)
        return text

    def _apply(self, messages: list[Message], first: bool) -> str:
        opening, whole = self.has_opening(messages), messages if first else self._earlier + messages
        text = self._run(whole, self._needs_parts, not opening)
        if not first:
            _, found, text = text.rpartition(_REPLY)
            if not found:
                raise ValueError("It leaves out replies, so it suits only one turn")
        if opening:
            before, mark, _ = text.rpartition(messages[-1]["content"])
            return before + mark
        return text

    def _run(self, messages: list[Message], as_parts: bool, new_turn: bool) -> str:
        if as_parts:
            messages = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
        return self._tokenizer.apply_chat_template(
            messages,
            chat_template=self._source,
            tokenize=False,
            add_generation_prompt=new_turn,
            **self._kwargs,
        )

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """The templates of some models that also see images read only lists of parts."""
        asked = [{"role": "user", "content": MARK}]
        try:
            return MARK not in self._run(asked, as_parts=False, new_turn=True)
        except Exception:  # If the real messages fail too, `render` reports it.
            return False

    def _check_keys(self, messages: list[Message], first: bool, text: str) -> None:
        for place, message in enumerate(messages):
            for key in (x for x in message if x not in self._labels and not _is_empty(message[x])):
                without = list(messages)
                without[place] = {name: x for name, x in message.items() if name != key}
                try:
                    is_read = self._render_whole(without, first) != text
                except Exception:  # The template needs the key.
                    is_read = True
                if not is_read:
                    raise ValueError(
                        f"The model would never see the {key!r} of a {message['role']} message, "
                        "which the chat template leaves out. Put it in the content, or remove it."
                    )

    def _warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            print(f"warning: {warning}", file=sys.stderr)


def has_opening(messages: list[Message]) -> bool:
    """Whether the last message is the start of the reply that the model is to finish."""
    return bool(messages) and messages[-1]["role"] == "assistant"


def _role_fallbacks(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the messages as they are, and then with more and more roles given to the user."""
    yield messages
    roles = {x["role"] for x in messages} - {"user", "assistant"}
    for unknown in (set(), roles - {"system"}, roles - {"tool"}, roles):
        if (form := _as_user(messages, unknown)) != messages:
            yield form


def _as_user(messages: list[Message], roles: Collection[str]) -> list[Message]:
    """Neighbouring user messages become one, since many templates want the roles to alternate."""
    result: list[Message] = []
    for message in messages:
        if message["role"] in roles:
            label = " ".join(str(message[x]) for x in ("role", "name") if message.get(x))
            message = {key: x for key, x in message.items() if key != "name"}
            message |= {"role": "user", "content": f"[{label}]\n{message['content']}"}
        if result and result[-1]["role"] == message["role"] == "user":
            before = result.pop()
            message = before | message | {"content": f"{before['content']}\n\n{message['content']}"}
        result.append(message)
    return result


def _with_contents(messages: list[Message], contents: dict[int, str]) -> list[Message]:
    return [x | {"content": contents.get(place, x["content"])} for place, x in enumerate(messages)]


def _holds(text: str, content: str) -> bool:
    """A template may trim the content, escape it as JSON, or move a word such as `/no_think`."""
    return content.strip() in text or not _words(content) - _words(text)


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", re.sub(r"\\+[nrt]", " ", text)))


def _repeated_tag(outline: str, mark: str, content: str) -> str:
    """The text before `mark` in which the template opens or closes the tag that `content` opens."""
    if not (tag := re.match(r"\s*<([^<>\s]+)>", content)):
        return ""
    header = outline.partition(mark)[0].rpartition(MARK)[2]
    found = re.search(rf"</?{re.escape(tag[1])}>\s*\S*\s*\Z", header)
    return found[0] if found else ""


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)

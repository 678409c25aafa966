"""How tools and their calls are written for a model whose chat template has no place for them.

The format is the most common one among open models: each call is JSON between two tags.
"""

import re

_LIST_TOOLS = """
{%- if tools and messages %}
{%- set listed = tools | map(attribute="function") | map("tojson") | join("\\n") %}
{%- set rule = 'To use a tool, reply <tool_call>{"name": NAME, "arguments": {...}}</tool_call>' %}
{%- set content = "Tools:\\n" ~ listed ~ "\\n" ~ rule ~ "\\n\\n" ~ messages[0].content %}
{%- set messages = [dict(messages[0], content=content)] + messages[1:] %}
{%- endif %}"""

_WRITE_CALLS = """
{%- set written = namespace(messages=[], content="") %}
{%- for message in messages %}
{%- set written.content = message.content %}
{%- for call in message.tool_calls or [] %}
{%- set json = {"name": call.function.name, "arguments": call.function.arguments} | tojson %}
{%- set written.content = (written.content or "") ~ "<tool_call>" ~ json ~ "</tool_call>" %}
{%- endfor %}
{%- set written.messages = written.messages + [dict(message, content=written.content)] %}
{%- endfor %}
{%- set messages = written.messages %}"""

TAGGED_JSON = {
    "start_anchor_pattern": r"\Z",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}
"""The response template with which transformers reads such calls."""


def with_tools(source: str) -> str:
    """The chat template, after code that puts into the messages whatever it would leave out."""
    listing = "" if re.search(r"\btools\b", source) else _LIST_TOOLS
    writing = "" if "tool_calls" in source else _WRITE_CALLS
    # Jinja drops one line break after a tag, which must not be the template's own.
    return f"{listing}{writing}\n{source}" if listing or writing else source

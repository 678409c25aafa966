"""Turns chat messages into a language model's tokens, and its replies back into text. Only new
messages are tokenised, so the tokens of earlier turns never change between acting and training."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from asyncrl.models.chat_template import MARK, ChatTemplate, Message, Tool

_OTHER_MEDIA = {"image", "image_url", "audio", "input_audio", "video"}


class Chat:
    def __init__(self, tokenizer: Any, generation: Any, template_kwargs: dict[str, object]) -> None:
        self._tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, template_kwargs)
        ends = generation.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self.ends = sorted({x for x in ends if x is not None})
        """The tokens that end a reply."""
        added = tokenizer.added_tokens_decoder.values()
        self._special = sorted((x.content for x in added if x.special), key=len, reverse=True)
        self._any_special = re.compile("|".join(map(re.escape, self._special)) or "(?!)")

    def extension(self, tokens: Sequence[int], messages: list[Message]) -> list[int]:
        """The tokens that `messages` add after `tokens`, up to where the model is to go on."""
        return self._tokens_after(tokens, self._render(self.template, messages, first=not tokens))

    def completion_prompt(
        self, tokens: list[int], messages: list[Message], tools: list[Tool], calls: list[Message]
    ) -> list[int]:
        """`tokens`, whose last reply made those tool `calls`, and then what `messages` add."""
        template = self.template.for_completion(self._marked(tools), self._marked(calls))
        text = self._render(template, messages, first=not tokens)
        if calls:  # The text starts within the last call, whose real tokens are already there.
            ends = "|".join(re.escape(self._tokenizer.decode([x])) for x in self.ends)
            if not (end := re.search(ends or "(?!)", text)):
                raise ValueError("The chat template does not end a turn that has a tool call.")
            text = text[end.end() if tokens[-1] in self.ends else end.start() :]
        return tokens + self._tokens_after(tokens, text)

    def text(self, reply: Sequence[int]) -> str:
        ended = bool(reply) and reply[-1] in self.ends
        return self._tokenizer.decode(reply[: len(reply) - ended])

    def _render(self, template: ChatTemplate, messages: list[Message], first: bool) -> str:
        messages = [x | {"content": _as_text(x["content"])} for x in messages]
        marked = self._marked(messages)
        if template.has_opening(messages):
            marked[-1]["content"] = self._any_special.sub(self._mark_end, messages[-1]["content"])
        return template.render(marked, first)

    def _tokens_after(self, tokens: Sequence[int], text: str) -> list[int]:
        if not self.template.exists:
            return self._encode(text) if tokens else self._as_document(self._encode(text))
        if tokens and tokens[-1] in self.ends:
            end = re.escape(self._tokenizer.decode(tokens[-1:]))
            text = re.sub(rf"\A\s*{end}", "", text)
        return self._encode(text)

    def _marked(self, items: list[Message]) -> list[Message]:
        """Special tokens are marked to be read as text, or a tool could speak as someone else."""
        return _map_text(lambda text: self._any_special.sub(self._mark, text), items)

    def _as_document(self, tokens: list[int]) -> list[int]:
        """Add the special tokens that the tokenizer itself puts around a text."""
        sample = self._tokenizer("a", return_special_tokens_mask=True)
        own = [place for place, added in enumerate(sample.special_tokens_mask) if not added]
        if tokens := sample.input_ids[: own[0]] + tokens + sample.input_ids[own[-1] + 1 :]:
            return tokens
        if self._tokenizer.bos_token_id is None:
            raise ValueError("The prompt is empty, and the model has no BOS token to go on from.")
        return [self._tokenizer.bos_token_id]  # As `generate` does with no input.

    def _mark_end(self, special: re.Match[str]) -> str:
        """The start of a reply speaks for the model, so only tokens that end a turn are marked."""
        ends = self._tokenizer.convert_tokens_to_ids(special[0]) in self.ends
        return self._mark(special) if ends else special[0]

    def _mark(self, special: re.Match[str]) -> str:
        return f"{MARK}({self._special.index(special[0])})"

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for place, piece in enumerate(re.split(rf"{MARK}\((\d+)\)", text)):
            marked = place % 2 == 1
            piece = self._special[int(piece)] if marked else piece
            tokens += self._tokenizer.encode(
                piece, add_special_tokens=False, split_special_tokens=marked, verbose=False
            )
        return tokens


def _as_text(content: object) -> str:
    """A list of text parts is joined, and other data, such as a tool's result, becomes JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list) else []
    if parts and all(map(_is_text_part, parts)):
        return "".join(x["text"] for x in parts)
    if media := _OTHER_MEDIA & {str(x.get("type")) for x in parts if isinstance(x, dict)}:
        raise ValueError(
            f"A message has a part of type {min(media)}, but the model gets only text. Remove it."
        )
    try:
        return json.dumps(content, ensure_ascii=False)
    except TypeError as error:
        raise ValueError(f"A message's content must be text or fit JSON: {error}.") from None


def _is_text_part(part: object) -> bool:
    """A table gives each part the keys of all the others, with None in them."""
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        return False
    given = {key: x for key, x in part.items() if x is not None}
    return given == {"type": "text", "text": part["text"]}


def _map_text(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(function, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(function, x) for x in value]
    return function(value) if isinstance(value, str) else value

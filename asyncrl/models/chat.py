"""Messages as tokens. Only what is new is rendered, so earlier turns never change."""

import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

Message = dict[str, Any]

_MARK = uuid.uuid4().hex
"""Stands in for text that the template or the tokenizer must not see."""


class Chat:
    def __init__(self, tokenizer: Any, generation: Any, template_kwargs: dict[str, Any]) -> None:
        self._tokenizer, self._template_kwargs = tokenizer, template_kwargs
        ends = generation.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self.ends = sorted({x for x in ends if x is not None})
        """The tokens that end a reply."""
        added = tokenizer.added_tokens_decoder.values()
        self._special = sorted((x.content for x in added if x.special), key=len, reverse=True)
        self._any_special = re.compile("|".join(map(re.escape, self._special)) or "(?!)")

    def extension(self, tokens: Sequence[int], messages: list[Message]) -> list[int]:
        """What follows a conversation's `tokens`, up to the start of the next reply."""
        messages = _map_text(self._mark_special, messages)
        if not self._tokenizer.chat_template:
            start = [self._tokenizer.bos_token_id] if self._tokenizer.bos_token else []
            return ([] if tokens else start) + self._encode("".join(x["content"] for x in messages))
        if not tokens:
            return self._encode(self._render(messages))
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK + "."}]
        _, found, text = self._render(before + messages).partition(_MARK + ".")
        if not found:
            raise ValueError("The chat template leaves out replies, so it suits only one turn.")
        if tokens[-1] in self.ends:
            end = re.escape(self._tokenizer.decode(tokens[-1:]))
            text = re.sub(rf"\A\s*{end}", "", text)
        return self._encode(text)

    def text(self, reply: Sequence[int]) -> str:
        ended = bool(reply) and reply[-1] in self.ends
        return self._tokenizer.decode(reply[: len(reply) - ended])

    def _render(self, messages: list[Message]) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **self._template_kwargs
        )

    def _mark_special(self, text: str) -> str:
        """Or a tool's output could end its turn, and speak as someone else."""
        return self._any_special.sub(lambda x: f"{_MARK}({self._special.index(x[0])})", text)

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for place, piece in enumerate(re.split(rf"{_MARK}\((\d+)\)", text)):
            marked = place % 2 == 1
            piece = self._special[int(piece)] if marked else piece
            tokens += self._tokenizer.encode(
                piece, add_special_tokens=False, split_special_tokens=marked, verbose=False
            )
        return tokens


def _map_text(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_text(function, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(function, x) for x in value]
    return function(value) if isinstance(value, str) else value

"""Replies from a language model, which are sampled in batches while its weights change."""

import asyncio
import dataclasses
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from asyncrl.models.batcher import Batcher, Progress, Request
from asyncrl.models.chat_template import Message
from asyncrl.models.language_model import LanguageModel
from asyncrl.models.layer_kinds import has_only_attention
from asyncrl.models.model import ModelSpec
from asyncrl.models.padded_batcher import PaddedBatcher
from asyncrl.models.paged_batcher import PagedBatcher
from asyncrl.rpc.codec import record

_MOST_REPLIES_ON_A_CPU = 32
"""So many share one pass. More would only slow each other, and then all end together."""


@record
class Turn(NamedTuple):
    context: list[int]
    """The tokens that came before the reply, since the last one."""
    reply: list[int]
    """Empty if the conversation had no room for one."""
    log_probs: list[float]
    text: str
    cut: bool
    """Whether a limit ended the reply."""


@dataclasses.dataclass
class _Reply:
    tokens: list[int] = dataclasses.field(default_factory=list)
    log_probs: list[float] = dataclasses.field(default_factory=list)


class Generator:
    """A reply joins the batch at the next token, and leaves it at its last.

    New weights empty the cache. Replies that are under way keep their tokens, and go on with them.
    """

    def __init__(self, spec: ModelSpec, device: str, deterministic: bool = False) -> None:
        algo = spec.algo
        model: Any = spec.build()
        self._model: LanguageModel = model.to(device)
        if spec.precision == "bf16" and not spec.config.lora_rank:
            model.bfloat16()
        self._most_tokens = min(algo.max_tokens, model.context or algo.max_tokens)
        self._most_reply = algo.max_reply_tokens
        most_replies = _MOST_REPLIES_ON_A_CPU if device == "cpu" else None
        self._busy_from = most_replies // 2 if most_replies else math.inf
        cache_tokens = max(algo.cache_tokens, 2 * self._most_tokens)
        batcher = PagedBatcher if has_only_attention(model.network.config) else PaddedBatcher
        self._batcher: Batcher = batcher(model, deterministic, cache_tokens, most_replies)
        self._running, self._answered = asyncio.Event(), asyncio.Event()
        self._restarter, self._loads = ThreadPoolExecutor(1), 0
        self._names = map(str, itertools.count())
        self._unanswered: dict[str, Request] = {}
        self._prefilling: dict[tuple[int, ...], asyncio.Future[None]] = {}

    async def load(self, weights: dict[str, torch.Tensor]) -> None:
        self._running.clear()
        # A restart prefills unfinished replies again, so let a busy CPU finish some first.
        while len(self._unanswered) >= self._busy_from:
            self._answered.clear()
            await self._answered.wait()
        self._loads += 1
        await asyncio.wrap_future(self._restarter.submit(self._restart, weights))
        for request in self._unanswered.values():  # The stop dropped those that were queued.
            self._batcher.add(request)
        self._running.set()

    def close(self) -> None:
        self._restarter.shutdown(cancel_futures=True)  # It waits for a restart that is in hand.
        self._batcher.stop()

    async def reply(self, tokens: list[int], messages: list[Message]) -> Turn:
        """The next turn of a conversation that has those `tokens`, and now these `messages`."""
        context = self._model.chat.extension(tokens, messages)
        reply = await self._sample(tokens + context, self._room_after(tokens + context))
        text = self._model.chat.text(reply.tokens)
        return Turn(context, reply.tokens, reply.log_probs, text, not self._ended(reply))

    def _room_after(self, prompt: list[int]) -> int:
        """The most tokens that a reply to this prompt may have."""
        return min(self._most_tokens - len(prompt), self._most_reply)

    async def _sample(self, prompt: list[int], most: int) -> _Reply:
        reply = _Reply()
        if most > 0:
            await self._prefill_once(prompt, reply)
            await self._extend(prompt, reply, most)
        return reply

    async def _prefill_once(self, prompt: list[int], reply: _Reply) -> None:
        """A group's prompts come together. The first is prefilled, and the rest find it cached."""
        if not self._batcher.caches_prompts:
            return
        if first := self._prefilling.get(key := tuple(prompt)):
            return await asyncio.shield(first)
        self._prefilling[key] = asyncio.get_running_loop().create_future()
        try:
            await self._extend(prompt, reply, 1)
        finally:
            self._prefilling.pop(key).set_result(None)

    async def _extend(self, prompt: list[int], reply: _Reply, most: int) -> None:
        while len(reply.tokens) < most and not self._ended(reply):
            while not self._running.is_set():
                await self._running.wait()
            loads = self._loads
            output = await self._request(prompt + reply.tokens, most - len(reply.tokens))
            if output.error and loads == self._loads:
                raise RuntimeError(f"Generation failed: {output.error}")
            reply.tokens += output.tokens
            reply.log_probs += output.log_probs

    async def _request(self, tokens: list[int], most: int) -> Progress:
        def answer(output: Progress) -> None:
            self._unanswered.pop(name, None)
            outputs.put_nowait(output)
            self._answered.set()

        name, outputs = next(self._names), asyncio.Queue[Progress]()
        self._unanswered[name] = Request(name, tokens, most, answer)
        try:
            self._batcher.add(self._unanswered[name])
            return await outputs.get()
        finally:
            if self._unanswered.pop(name, None):  # Its caller has gone.
                self._batcher.cancel(name)
                self._answered.set()

    def _ended(self, reply: _Reply) -> bool:
        return bool(reply.tokens) and reply.tokens[-1] in self._model.chat.ends

    def _restart(self, weights: dict[str, torch.Tensor]) -> None:
        self._batcher.stop()
        self._model.load_state_dict(weights)
        self._batcher.start()

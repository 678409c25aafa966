"""Sampling for models that the continuous batching of transformers does not take, such as those
with linear-attention, state-space or convolution layers."""

import asyncio
import copy
import dataclasses
import threading
import traceback
from typing import Any

import torch
from torch import Tensor

from asyncrl.models.batcher import Progress, Request
from asyncrl.models.language_model import LanguageModel
from asyncrl.models.padded_cache import can_join, holds_keys, join, select

_MOST_REPLIES = 256
"""Each reply has recurrent states of its own, however few tokens it has."""


@dataclasses.dataclass(eq=False)
class _Reply:
    request: Request
    loop: asyncio.AbstractEventLoop
    tokens: list[int] = dataclasses.field(default_factory=list)
    log_probs: list[float] = dataclasses.field(default_factory=list)

    @property
    def cached(self) -> int:
        """How many tokens the network has read, which is all but the last that was sampled."""
        return len(self.request.prompt) + len(self.tokens) - 1


@dataclasses.dataclass
class _Batch:
    """Replies that share a pass. Each has one row of the `cache`, which is `width` tokens wide."""

    replies: list[_Reply]
    cache: Any
    width: int


class PaddedBatcher:
    """A `Batcher` that reads each prompt alone, and then adds its state to one running batch.

    So no padding passes through a convolution or a recurrence. Requests that wait with the same
    prompt share its reading. Replies whose caches cannot be joined take turns instead.
    """

    caches_prompts = False

    def __init__(
        self, model: LanguageModel, deterministic: bool, cache_tokens: int, most_replies: int | None
    ) -> None:
        self._model, self._deterministic = model, deterministic
        self._cache_tokens, self._most_replies = cache_tokens, most_replies or _MOST_REPLIES
        self._batches: list[_Batch] = []
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition()
        """It guards `_unfinished` and `_stopped`, which other threads change."""
        self._unfinished: dict[str, _Reply] = {}
        self._stopped = True

    def start(self) -> None:
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)
        self._thread.start()

    def add(self, request: Request) -> None:
        with self._changed:
            if self._stopped:
                raise RuntimeError("Generation has stopped.")
            self._unfinished[request.name] = _Reply(request, asyncio.get_running_loop())
            self._changed.notify()

    def cancel(self, name: str) -> None:
        with self._changed:
            self._unfinished.pop(name, None)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        if self._thread:
            self._thread.join()
        self._finish_all()

    @torch.inference_mode()
    def _run(self) -> None:
        while self._wait_for_work():
            try:
                while not self._stopped and (waiting := self._next_to_begin()):
                    self._begin(waiting[0].request.prompt)
                self._drop_finished()
                for batch in self._batches:
                    self._advance(batch)
                self._drop_finished()
            except Exception:
                self._finish_all(traceback.format_exc())

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._unfinished or self._stopped)
            return not self._stopped

    def _next_to_begin(self, prompt: list[int] | None = None) -> list[_Reply]:
        """The replies that have not begun and that there is room for, perhaps of one `prompt`."""
        with self._changed:
            waiting = [x for x in self._unfinished.values() if not x.tokens]
        replies = [x for batch in self._batches for x in batch.replies]
        rows, admitted = len(replies), []
        width = max((len(x.request.prompt) + x.request.most for x in replies), default=0)
        for reply in waiting:
            if prompt is not None and reply.request.prompt != prompt:
                continue
            rows, width = rows + 1, max(width, len(reply.request.prompt) + reply.request.most)
            if rows > self._most_replies or (rows > 1 and rows * width > self._cache_tokens):
                break
            admitted.append(reply)
        return admitted

    def _begin(self, prompt: list[int]) -> None:
        network = self._model.network
        tokens = torch.tensor([prompt], device=network.device)
        output = network(tokens, use_cache=True, logits_to_keep=1)
        replies = self._next_to_begin(prompt)  # More of its group may have come by now.
        if not replies:
            return
        self._sample(replies, output.logits[:, -1].expand(len(replies), -1))
        if not can_join(output.cache):
            self._batches += [
                _Batch([x], copy.deepcopy(output.cache), len(prompt)) for x in replies
            ]
            return
        select(output.cache, [0] * len(replies), len(prompt))
        if not self._batches:
            self._batches.append(_Batch(replies, output.cache, len(prompt)))
            return
        (batch,) = self._batches
        batch.replies += replies
        batch.width = max(batch.width, len(prompt))
        join(batch.cache, output.cache, batch.width)

    def _advance(self, batch: _Batch) -> None:
        network = self._model.network
        inputs = torch.tensor(
            [(x.tokens[-1], x.cached) for x in batch.replies], device=network.device
        )
        tokens, positions = inputs[:, :1], inputs[:, 1:]
        mask = None
        # Only keys are padded. Mamba has none, and would take a mask for that of its one new token.
        if any(x.cached < batch.width for x in batch.replies) and holds_keys(batch.cache):
            columns = torch.arange(batch.width + 1, device=network.device)
            mask = (columns >= batch.width - positions).long()
        output = network(
            tokens, attention_mask=mask, position_ids=positions, cache=batch.cache, use_cache=True
        )
        batch.cache, batch.width = output.cache, batch.width + 1
        self._sample(batch.replies, output.logits[:, -1])

    def _sample(self, replies: list[_Reply], logits: Tensor) -> None:
        every = (logits.float() / self._model.temperature).log_softmax(-1)
        tokens = (
            every.argmax(-1, keepdim=True) if self._deterministic else every.exp().multinomial(1)
        )
        sampled = zip(
            replies, tokens[:, 0].tolist(), every.gather(1, tokens)[:, 0].tolist(), strict=True
        )
        for reply, token, log_prob in sampled:
            reply.tokens.append(token)
            reply.log_probs.append(log_prob)
            finished = token in self._model.chat.ends or len(reply.tokens) >= reply.request.most
            if finished or reply.request.streaming:
                self._report(reply, finished)

    def _drop_finished(self) -> None:
        """Take the rows of finished and cancelled replies out of their batches."""
        with self._changed:
            unfinished = set(self._unfinished.values())
        self._batches = [x for x in self._batches if unfinished.intersection(x.replies)]
        for batch in self._batches:
            rows = [row for row, reply in enumerate(batch.replies) if reply in unfinished]
            if len(rows) < len(batch.replies):
                batch.replies = [batch.replies[row] for row in rows]
                batch.width = max(x.cached for x in batch.replies)
                select(batch.cache, rows, batch.width)

    def _finish_all(self, error: str | None = None) -> None:
        self._batches = []
        with self._changed:
            for reply in list(self._unfinished.values()):
                self._report(reply, finished=True, error=error)

    def _report(self, reply: _Reply, finished: bool, error: str | None = None) -> None:
        with self._changed:
            if reply.request.name not in self._unfinished:
                return
            if finished:
                del self._unfinished[reply.request.name]
        progress = Progress(list(reply.tokens), list(reply.log_probs), finished, error)
        reply.loop.call_soon_threadsafe(reply.request.report, progress)

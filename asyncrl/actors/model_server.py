"""The part that runs one policy's model for many actors, under `inference=server`."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from time import perf_counter
from typing import NoReturn, TypeVar

import numpy as np
import torch

from asyncrl.actors.publication import Follower, Publication, Subscription
from asyncrl.actors.shared_rows import RowReader, SharedRows
from asyncrl.compute import devices
from asyncrl.compute.transfers import upload_aside
from asyncrl.data import Nest, concatenate, leaves, length, take
from asyncrl.models.chat_template import Message
from asyncrl.models.completer import Completer, Draft, Earlier, Prompt, Query
from asyncrl.models.generator import Turn
from asyncrl.models.inference import Acting, Inference, Moment, Questions
from asyncrl.models.model import ModelSpec
from asyncrl.models.shared_weights import read_weights
from asyncrl.rpc import Handle, Remote, meter, remote
from asyncrl.rpc.codec import record
from asyncrl.rpc.shared import Gone
from asyncrl.rpc.tracebacks import describe
from asyncrl.rpc.worker import offload

_MOST_REQUESTS = 4096


@record
@dataclass
class ActRequest:
    """The arguments of `Inference.act`, for a group of one actor's envs."""

    inputs: dict[str, Nest]
    moment: Moment | None
    numbers: np.ndarray
    arrived: float = field(init=False, default_factory=perf_counter)


@record
@dataclass
class Reply:
    outputs: Nest = None
    error: str = ""
    """The model's traceback, if it raised."""
    seconds: float = 0.0
    """How long the request was in the server."""
    compile_seconds: float = 0.0


R = TypeVar("R", ActRequest, Questions)


class ModelServer(Remote):
    """The requests that arrive during one forward pass make up the next one."""

    def __init__(
        self, model: ModelSpec, outlet: Handle, acting: Acting, threads: int, seed: int
    ) -> None:
        devices.select(device := torch.device(acting.device))
        torch.set_num_threads(threads)
        torch.manual_seed(seed)
        self._follower, self._policy, self._device = Follower(outlet), model.policy, device
        self._version, self._loaded = -1, asyncio.Event()
        meter.current().report(lambda: {"version": self._version})
        self._rows = RowReader()
        self._build(model, acting)

    async def main(self) -> NoReturn:
        while True:
            news = await self._follower.next(Subscription(self._version + 1, [self._policy]))
            await self._load(news)
            self._version = news.version
            self._loaded.set()
            self._loaded.clear()

    @remote
    async def wait_for(self, version: int) -> None:
        """Return once the server has that version of the weights, or a newer one."""
        while self._version < version:
            await self._loaded.wait()

    @remote
    def can_read(self, arrays: list[SharedRows]) -> bool:
        """Whether requests may name rows of these arrays, in place of holding them."""
        with contextlib.suppress(Gone):
            return all(self._rows.open(x).size for x in arrays)
        return False

    @remote(batch=_MOST_REQUESTS)
    async def act(self, requests: list[ActRequest]) -> list[Reply]:
        # Actors call `wait_for` first, but this server may have replaced the one that they asked.
        await self.wait_for(max(x.moment[0] if x.moment else 0 for x in requests))
        replies = await offload(_merged, requests, self._read_rows, self._act)
        for request, reply in zip(requests, replies, strict=True):
            reply.seconds = perf_counter() - request.arrived
            reply.compile_seconds = self._inference.compile_seconds
        return replies

    @remote(batch=_MOST_REQUESTS)
    async def answer(self, requests: list[Questions]) -> list[Reply]:
        await self.wait_for(max(x.version for x in requests))
        return await offload(_merged, requests, _form_of, self._answer)

    def _build(self, model: ModelSpec, acting: Acting) -> None:
        self._inference = Inference(model.build(), acting)

    async def _load(self, news: Publication) -> None:
        weights: Nest = news.weights[self._policy]
        if self._device.type != "cpu":  # Forward passes go on meanwhile.
            weights = await asyncio.to_thread(upload_aside, read_weights(weights), self._device)
        await offload(self._inference.receive, news.version, weights, news.oldest)

    def _read_rows(self, request: ActRequest) -> Hashable:
        """Fill in the request's observations, and give the key by which requests are merged."""
        request.inputs["obs"] = self._rows.read(request.inputs["obs"])
        return request.moment

    def _act(self, requests: list[ActRequest]) -> Nest:
        inputs, numbers = _joined([(x.inputs, x.numbers) for x in requests])
        return self._inference.act(inputs, requests[0].moment, numbers)

    def _answer(self, requests: list[Questions]) -> Nest:
        rows = _joined([(x.inputs, x.envs, x.counts) for x in requests])
        return self._inference.answer(Questions(requests[0].method, requests[0].version, *rows))


class LanguageServer(ModelServer):
    """transformers batches the replies. It also tokenises here, so actors need no model files."""

    async def main(self) -> NoReturn:
        with contextlib.closing(self._generator):
            await super().main()

    @remote(in_flight=100_000)  # A Loop has one call at a time.
    async def reply(self, tokens: list[int], messages: list[Message]) -> Turn:
        return await self._generator.reply(tokens, messages)

    @remote(in_flight=100_000)
    async def prompt_for(self, query: Query, earlier: Earlier | None) -> Prompt:
        return await self._generator.prompt_for(query, earlier)

    @remote(in_flight=100_000)
    async def go_on(self, query: Query, prompt: list[int], draft: Draft) -> Draft:
        return await self._generator.go_on(query, prompt, draft)

    def _build(self, model: ModelSpec, acting: Acting) -> None:
        self._generator = Completer(model, acting.device)

    async def _load(self, news: Publication) -> None:
        await self._generator.load(read_weights(news.weights[self._policy]))


def _merged(
    requests: list[R], key: Callable[[R], Hashable], run: Callable[[list[R]], Nest]
) -> list[Reply]:
    """Run the requests that have one key together, and give each request its rows."""
    replies, groups = [Reply() for _ in requests], defaultdict(list)
    for request, reply in zip(requests, replies, strict=True):
        try:
            groups[key(request)].append((request, reply))
        except Gone as error:  # Its actor has died, which must not spoil the others' requests.
            reply.error = describe(error)
    for group in groups.values():
        try:
            outputs, start = run([request for request, _ in group]), 0
        except Exception as error:
            for _, reply in group:
                reply.error = describe(error)
            continue
        for request, reply in group:
            rows = slice(start, start := start + length(request.inputs))
            reply.outputs = take(outputs, rows)
    return replies


def _joined(nests: list[Nest]) -> Nest:
    return concatenate(nests) if nests[1:] else nests[0]


def _form_of(questions: Questions) -> Hashable:
    arrays = ((path, x.dtype, x.shape[1:]) for path, x in leaves(questions.inputs))
    return questions.method, questions.version, *arrays

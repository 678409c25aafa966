"""One model that acts for many actors."""

import asyncio
import time
from typing import Any, NamedTuple, NoReturn

import torch

from asyncrl.compute import devices
from asyncrl.data import Nest, concatenate, length, take
from asyncrl.models.model import ModelSpec
from asyncrl.models.repeatable import Blocks, Stamp, make_inference
from asyncrl.rpc import Handle, Remote, remote
from asyncrl.rpc.tasks import together
from asyncrl.rpc.worker import offload


class _Request(NamedTuple):
    inputs: dict[str, Nest]
    stamp: Stamp | None
    lanes: Any
    reply: asyncio.Future[Any]


class ModelServer(Remote):
    """Whatever arrives during one forward pass makes up the next, and weights load in between."""

    def __init__(
        self,
        model: ModelSpec,
        learner: Handle,
        device: str,
        threads: int,
        seed: int,
        blocks: Blocks | None = None,
        **options: Any,
    ) -> None:
        """A repeatable run has `blocks`. `options` are `compile` and `precision`."""
        devices.select(torch.device(device))
        torch.set_num_threads(threads)
        torch.manual_seed(seed)
        self._inference = make_inference(model.build(), blocks, device, **options)
        self._learner, self._policy = learner, model.policy
        self._requests: asyncio.Queue[_Request] = asyncio.Queue()

    async def main(self) -> None:
        await together(self._inference.follow(self._learner, self._policy, offload), self._serve())

    @remote
    async def act(
        self, inputs: dict[str, Nest], stamp: Stamp | None = None, lanes: Any = None
    ) -> tuple[dict[str, Nest], float, float]:
        """The outputs for these rows, the seconds that they spent here, and all spent compiling."""
        began = time.perf_counter()
        reply = asyncio.get_running_loop().create_future()
        await self._inference.wait_for(stamp[0] if stamp else 0)  # It may have replaced another.
        self._requests.put_nowait(_Request(inputs, stamp, lanes, reply))
        return await reply, time.perf_counter() - began, self._inference.compile_seconds

    @remote
    async def wait_for(self, version: int) -> None:
        """Return once every later action will come from `version` or a newer one."""
        await self._inference.wait_for(version)

    async def _serve(self) -> NoReturn:
        while True:
            requests = [await self._requests.get()]
            while not self._requests.empty():
                requests.append(self._requests.get_nowait())
            for stamp in sorted({request.stamp or () for request in requests}):
                await self._answer([x for x in requests if (x.stamp or ()) == stamp])

    async def _answer(self, requests: list[_Request]) -> None:
        inputs, stamp = requests[0].inputs, requests[0].stamp
        if len(requests) > 1:
            inputs = concatenate([x.inputs for x in requests])
        place = (stamp, concatenate([x.lanes for x in requests])) if stamp else ()
        outputs, start = await offload(self._inference.act, inputs, *place), 0
        for request in requests:
            rows = slice(start, start + length(request.inputs["obs"]))
            start = rows.stop
            if not request.reply.cancelled():
                request.reply.set_result(take(outputs, rows))

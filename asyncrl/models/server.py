"""One model that acts for many actors."""

import asyncio
import time
from typing import Any, NoReturn

import torch

from asyncrl.compute import devices
from asyncrl.data import Nest, concatenate, length, take
from asyncrl.models.inference import Inference
from asyncrl.models.model import ModelSpec
from asyncrl.rpc import Handle, Remote, remote
from asyncrl.rpc.tasks import together
from asyncrl.rpc.worker import offload


class ModelServer(Remote):
    """Whatever arrives during one forward pass makes up the next, and weights load in between."""

    def __init__(
        self,
        model: ModelSpec,
        learner: Handle,
        device: str,
        threads: int,
        seed: int,
        **options: Any,
    ) -> None:
        """`options` are `compile` and `precision`."""
        devices.select(torch.device(device))
        torch.set_num_threads(threads)
        torch.manual_seed(seed)
        self._inference = Inference(model.build(), device, **options)
        self._learner, self._policy = learner, model.policy
        self._requests: asyncio.Queue[tuple[Nest, asyncio.Future[Any]]] = asyncio.Queue()

    async def main(self) -> None:
        await together(self._inference.follow(self._learner, self._policy, offload), self._serve())

    @remote
    async def act(self, inputs: dict[str, Nest]) -> tuple[dict[str, Nest], float, float]:
        """The outputs for these rows, the seconds that they spent here, and all spent compiling."""
        began = time.perf_counter()
        reply = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((inputs, reply))
        return await reply, time.perf_counter() - began, self._inference.compile_seconds

    @remote
    async def wait_for(self, version: int) -> None:
        """Return once every later action will come from `version` or a newer one."""
        await self._inference.wait_for(version)

    async def _serve(self) -> NoReturn:
        await self._inference.wait_for(0)  # A server that replaces another is called at once.
        while True:
            requests = [await self._requests.get()]
            while not self._requests.empty():
                requests.append(self._requests.get_nowait())
            outputs = await offload(self._inference, concatenate([x for x, _ in requests]))
            start = 0
            for inputs, reply in requests:
                rows = slice(start, start + length(inputs["obs"]))
                start = rows.stop
                if not reply.cancelled():
                    reply.set_result(take(outputs, rows))

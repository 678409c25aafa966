"""A copy of the model for acting: numpy in and out, with versioned weights."""

import asyncio
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from asyncrl import seeds
from asyncrl.compute import devices
from asyncrl.compute.compiled import Compiled
from asyncrl.compute.transfers import download, upload
from asyncrl.data import Batch, Nest, leaves, length, map_nest, take
from asyncrl.models.model import Model
from asyncrl.rpc import Handle

Weights = dict[str, torch.Tensor]


class Inference:
    def __init__(
        self,
        model: Model,
        device: str = "cpu",
        deterministic: bool = False,
        *,
        compile: bool = False,
        precision: str = "float32",
    ) -> None:
        self.model = model.to(device).eval()
        self.version = self.newest = -1
        """The one that the model has, and the latest that has arrived."""
        self.stream: Iterator[int] | None = None
        """If set, it seeds each pass."""
        self._device, self._deterministic = torch.device(device), deterministic
        self._precision = precision
        step = Compiled(self._act_step, "The act step", lambda: [model])
        self._compiled = step if compile else None
        self._arrived = asyncio.Event()

    @property
    def compile_seconds(self) -> float:
        return self._compiled.seconds if self._compiled else 0.0

    def __call__(self, inputs: dict[str, Nest]) -> dict[str, Nest]:
        """The model's outputs for some rows, with each row's `env_action` and `version`."""
        rows = length(inputs["obs"])
        if self.stream:
            seeds.seed_torch(next(self.stream), self._device)
        if self._device.type == "cpu":
            outputs = self._forward(inputs, rows)
        else:
            # A CUDA graph is recorded for each size, so there must be few.
            size = padded_size(rows) if self._compiled and self._compiled.in_use else rows
            padded = inputs if size == rows else take(inputs, np.arange(size).clip(0, rows - 1))
            with devices.using(self._device, self._precision):
                outputs = take(self._forward(padded, size), slice(rows))
        outputs["version"] = np.full(rows, self.version)
        return outputs

    def act(self, inputs: dict[str, Nest], *place: Any) -> dict[str, Nest]:
        """For actors. Only a repeatable run says when and for whom it is."""
        return self(inputs)

    def on_device(self, inputs: Batch) -> dict[str, Nest]:
        """With tensors in and out. They are copies, since a CUDA graph reuses its outputs."""
        return map_nest(torch.clone, (self._compiled or self._act_step)(inputs))

    def tensors(self, inputs: dict[str, Nest]) -> Batch:
        return Batch(map_nest(lambda array: upload(array, self._device), inputs))

    def load(self, version: int, weights: Weights) -> None:
        with devices.using(self._device, self._precision):
            self.model.load_state_dict(map_nest(lambda x: upload(x, self._device), weights))
        self.version = version

    def receive(self, version: int, weights: Weights, oldest: int) -> None:
        """No action is still wanted from a version before the `oldest`."""
        self.load(version, weights)
        self.newest = version

    async def follow(self, learner: Handle, policy: str, run: Any = None) -> NoReturn:
        """Load each newer version. `run` is how, if forward passes are on another thread."""
        while True:
            update = await learner.weights(self.newest, policy)
            if run:
                await run(self.receive, *update)
            else:
                self.receive(*update)
            self._arrived.set()
            self._arrived.clear()

    async def wait_for(self, version: int) -> None:
        while self.newest < version:
            await self._arrived.wait()

    def _act_step(self, inputs: Batch) -> dict[str, Nest]:
        """This is what is compiled."""
        with devices.autocast(self._device, self._precision):
            outputs = dict(self.model.act(inputs, self._deterministic))
        if self._precision == "bf16":  # numpy has none.
            outputs = map_nest(lambda x: x.float() if x.dtype is torch.bfloat16 else x, outputs)
        outputs["env_action"] = self.model.to_env(outputs["action"])
        return outputs

    def _forward(self, inputs: dict[str, Nest], rows: int) -> dict[str, Nest]:
        with torch.inference_mode():
            outputs = (self._compiled or self._act_step)(self.tensors(inputs))
            outputs = outputs if self._device.type == "cpu" else download(outputs)
            outputs = map_nest(lambda tensor: tensor.numpy(force=True), outputs)
        for path, array in leaves(outputs):
            if array.shape[:1] != (rows,):
                raise ValueError(
                    f"{type(self.model).__name__}.act must give one row per observation, but "
                    f"for {rows} of them its output {path} has shape {array.shape}."
                )
        return outputs


def padded_size(rows: int) -> int:
    """The next power of two. One row is two, because torch compiles a size of 1 apart."""
    return max(1 << (rows - 1).bit_length(), 2)

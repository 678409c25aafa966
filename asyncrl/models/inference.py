"""A copy of the model for acting: numpy in and out, with versioned weights."""

import asyncio
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import torch

from asyncrl import seeds
from asyncrl.compute import devices
from asyncrl.compute.compiled import Compiled
from asyncrl.compute.precision import computing_in
from asyncrl.compute.transfers import download, upload, upload_aside, upload_together, wait_for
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
        self._spare_env: int | None = None
        """The env number of padding. It is kept, because reading it waits for the device."""

    @property
    def compile_seconds(self) -> float:
        return self._compiled.seconds if self._compiled else 0.0

    def __call__(self, inputs: dict[str, Nest]) -> dict[str, Nest]:
        """The model's outputs for some rows, with each row's `env_action` and `version`."""
        if self.stream:
            seeds.seed_torch(next(self.stream), self._device)
        if self._device.type != "cpu" and self._compiled and self._compiled.in_use:
            rows = length(inputs["obs"])  # A CUDA graph is recorded for each size, so have few.
            return self._forward_padded(inputs, padded_size(rows), np.arange(rows))
        return self._forward(inputs)

    def act(self, inputs: dict[str, Nest], *place: Any) -> dict[str, Nest]:
        """For actors. Only a repeatable run says when and for whom it is."""
        return self(inputs)

    def on_device(self, inputs: Batch) -> dict[str, Nest]:
        """With tensors in and out. They are copies, since a CUDA graph reuses its outputs."""
        return map_nest(torch.clone, (self._compiled or self._act_step)(inputs))

    def tensors(self, inputs: dict[str, Nest]) -> Batch:
        return Batch(upload_together(inputs, self._device))

    def load(self, version: int, weights: Weights) -> None:
        with devices.using(self._device, self._precision):
            self.model.load_state_dict(map_nest(lambda x: upload(x, self._device), weights))
            wait_for(self._device)  # Another stream may then take the memory of these weights.
        self.version, self._spare_env = version, None

    def receive(self, version: int, weights: Weights, oldest: int) -> None:
        """No action is still wanted from a version before the `oldest`."""
        self.load(version, weights)
        self.newest = version

    async def follow(self, learner: Handle, policy: str, run: Any = None) -> NoReturn:
        """Load each newer version. `run` is how, if forward passes are on another thread."""
        while True:
            version, weights, oldest = await learner.weights(self.newest, policy)
            if self._device.type != "cpu":  # Forward passes go on meanwhile.
                weights = await asyncio.to_thread(upload_aside, weights, self._device)
            if run:
                await run(self.receive, version, weights, oldest)
            else:
                self.receive(version, weights, oldest)
            self._arrived.set()
            self._arrived.clear()

    async def wait_for(self, version: int) -> None:
        while self.newest < version:
            await self._arrived.wait()

    def _act_step(self, inputs: Batch) -> dict[str, Nest]:
        """This is what is compiled."""
        with computing_in(self._precision):
            outputs = dict(self.model.act(inputs, self._deterministic))
        if reserved := [name for name in ("env_action", "version") if name in outputs]:
            raise ValueError(
                f"{type(self.model).__name__}.act gives an output named {reserved[0]}, which "
                "asyncrl sets itself. Rename that output."
            )
        outputs["env_action"] = self.model.to_env(outputs["action"])
        return outputs

    def _forward_padded(
        self, inputs: dict[str, Nest], size: int, slots: np.ndarray
    ) -> dict[str, Nest]:
        """A pass of `size` rows, in which the inputs have the rows `slots`. Only they are sent."""
        sources, envs = np.zeros(size, int), {}
        sources[slots] = np.arange(len(slots))
        if "env" in inputs:  # A model may keep noise for each env, so padding is none of them.
            self._spare_env = self._spare_env or int(self.model.get_buffer("env_count"))
            envs["env"] = np.full(size, self._spare_env)
            envs["env"][slots] = inputs["env"][: len(slots)]
        return take(self._forward(inputs, sources, envs), slots)

    def _forward(
        self, inputs: dict[str, Nest], sources: np.ndarray | None = None, own: Any = None
    ) -> dict[str, Nest]:
        """With `sources`, the pass has those rows of the inputs, and the fields of `own` whole."""
        rows = length(inputs["obs"]) if sources is None else len(sources)
        with devices.using(self._device, self._precision), torch.inference_mode():
            if sources is None:
                tensors = self.tensors(inputs)
            else:
                sent, index, own = upload_together((inputs, sources, own), self._device)
                tensors = Batch(map_nest(lambda x: x.index_select(0, index), sent), **own)
            outputs = (self._compiled or self._act_step)(tensors)
            outputs = outputs if self._device.type == "cpu" else download(outputs)
            outputs = map_nest(lambda tensor: tensor.numpy(force=True), outputs)
        for path, array in leaves(outputs):
            if array.shape[:1] != (rows,):
                raise ValueError(
                    f"{type(self.model).__name__}.act must give one row per observation, but "
                    f"for {rows} of them its output {path} has shape {array.shape}."
                )
        outputs["version"] = np.full(rows, self.version)
        return outputs


def padded_size(rows: int) -> int:
    """The next power of two. One row is two, because torch compiles a size of 1 apart."""
    return max(1 << (rows - 1).bit_length(), 2)

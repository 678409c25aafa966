"""A copy of the model for acting: numpy in and out, with versioned weights."""

import asyncio
from typing import Any, NoReturn

import numpy as np
import torch

from asyncrl.data import Batch, Nest, leaves, length, map_nest
from asyncrl.models.model import Model
from asyncrl.models.shortcut import Shortcut, applies_to

Weights = dict[str, torch.Tensor]


class Inference:
    def __init__(self, model: Model, device: str = "cpu", deterministic: bool = False) -> None:
        self.model = model.to(device).eval()
        self.version = -1
        self._device, self._deterministic = torch.device(device), deterministic
        self._arrived = asyncio.Event()
        self._shortcut = Shortcut(model, deterministic) if applies_to(model) else None

    def __call__(self, inputs: dict[str, Nest]) -> dict[str, Nest]:
        """The model's outputs for some rows, with each row's `env_action` and `version`."""
        if self._shortcut and len(inputs) == 1:
            outputs = self._shortcut(inputs["obs"])
        else:
            outputs = self._forward(inputs)
        outputs["version"] = np.full(length(outputs["action"]), self.version)
        return outputs

    def tensors(self, inputs: dict[str, Nest]) -> Batch:
        return Batch(map_nest(lambda array: torch.from_numpy(array).to(self._device), inputs))

    def load(self, version: int, weights: Weights) -> None:
        self.model.load_state_dict(weights)
        self.version = version

    async def follow(self, learner: Any, policy: str, run: Any = None) -> NoReturn:
        """Load each newer version. `run` is how, if forward passes are on another thread."""
        while True:
            update = await learner.weights(self.version, policy)
            if run:
                await run(self.load, *update)
            else:
                self.load(*update)
            self._arrived.set()
            self._arrived.clear()

    async def wait_for(self, version: int) -> None:
        while self.version < version:
            await self._arrived.wait()

    def _forward(self, inputs: dict[str, Nest]) -> dict[str, Nest]:
        with torch.inference_mode():
            outputs = dict(self.model.act(self.tensors(inputs), self._deterministic))
            outputs["env_action"] = self.model.to_env(outputs["action"])
            outputs = map_nest(lambda tensor: tensor.numpy(force=True), outputs)
        rows = length(inputs["obs"])
        for path, array in leaves(outputs):
            if array.shape[:1] != (rows,):
                raise ValueError(
                    f"{type(self.model).__name__}.act must give one row per observation, but "
                    f"for {rows} of them its output {path} has shape {array.shape}."
                )
        return outputs

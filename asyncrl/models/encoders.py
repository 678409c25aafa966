"""Networks from preprocessed observations to a vector of features."""

import itertools
import math
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from asyncrl.data import Nest, leaves, map_nest
from asyncrl.errors import ConfigError
from asyncrl.models.cnns import CNNS, initialised
from asyncrl.models.config import ModelConfig
from asyncrl.models.dense import Tower, dense
from asyncrl.models.observations import image_axes
from asyncrl.spaces import as_nest


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    return initialised(nn.Linear(inputs, outputs), gain)


class Encoder(nn.Module):
    """A CNN on each image, then `model.hidden` on all the parts side by side: `[rows, size]`."""

    def __init__(self, space: Space[Any], example: Nest, config: ModelConfig) -> None:
        super().__init__()

        def reader(leaf: Space[Any], x: Tensor) -> Any:
            return CNNS[config.cnn](*x.shape[1:]) if image_axes(leaf) else _flatten

        self._readers = map_nest(reader, as_nest(space), example)
        self.cnns = nn.ModuleList(x for _, x in leaves(self._readers) if x is not _flatten)
        widths = [self.join(example).shape[1], *config.hidden]
        self.layers = nn.ModuleList(linear(*pair) for pair in itertools.pairwise(widths))
        self.size = widths[-1]
        self._activation = config.activation

    def forward(self, obs: Nest) -> Tensor:
        return dense(self.join(obs), self._activation, Tower(list(self.layers), []))[0]

    def join(self, obs: Nest) -> Tensor:
        """The input of the fully connected layers."""
        parts = map_nest(lambda read, x: read(x), self._readers, obs)
        return parts if isinstance(parts, Tensor) else torch.cat([x for _, x in leaves(parts)], 1)


class OwnEncoder(nn.Module):
    """The user's network, with the `size` of its output."""

    def __init__(self, space: Space[Any], example: Nest, config: Any) -> None:
        super().__init__()
        self.network = config.encoder(space)
        try:
            output = self.network.eval()(example)
        except RuntimeError as error:
            shapes = map_nest(lambda x: list(x.shape), example)
            raise ConfigError(f"model.encoder fails on an input of {shapes}: {error}") from None
        self.network.train()
        if not (isinstance(output, Tensor) and output.ndim == 2 and len(output) == 1):
            found = getattr(output, "shape", type(output).__name__)
            raise ConfigError(f"model.encoder must give [rows, features], but gave {found}.")
        self.size = output.shape[1]

    def forward(self, obs: Nest) -> Tensor:
        return self.network(obs)


def _flatten(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(x.shape[0], -1)

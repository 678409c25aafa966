"""Networks from preprocessed observations to a vector of features. `Model.make_encoder` builds an
`Encoder`, or an `OwnEncoder` around the user's network if `model.encoder` is set."""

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
from asyncrl.models.nests import fill, outline
from asyncrl.models.observations import image_axes
from asyncrl.spaces import as_nest


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    return initialised(nn.Linear(inputs, outputs), gain)


class Encoder(nn.Module):
    """A CNN on each image, then `model.hidden` on all the parts side by side: `[rows, size]`."""

    def __init__(self, space: Space[Nest], example: Nest, config: ModelConfig) -> None:
        super().__init__()
        spaces = as_nest(space)
        self._outline = outline(spaces)
        self._is_image = [bool(image_axes(leaf)) for _, leaf in leaves(spaces)]
        self.cnns = nn.ModuleList(
            CNNS[config.cnn](*x.shape[1:])
            for (_, x), is_image in zip(leaves(example), self._is_image, strict=True)
            if is_image
        )
        widths = [self._join(example).shape[1], *config.hidden]
        self.layers = nn.ModuleList(linear(*pair) for pair in itertools.pairwise(widths))
        self.size = widths[-1]
        self._activation = config.activation

    def forward(self, obs: Nest) -> Tensor:
        x = self._join(obs)
        for layer in self.layers:
            x = getattr(layer(x), self._activation)()
        return x

    def _join(self, obs: Nest) -> Tensor:
        """The input of the fully connected layers."""
        cnns = iter(self.cnns)
        readers = fill(self._outline, [next(cnns) if x else _flatten for x in self._is_image])
        parts = map_nest(lambda read, x: read(x), readers, obs)
        return parts if isinstance(parts, Tensor) else torch.cat([x for _, x in leaves(parts)], 1)


class OwnEncoder(nn.Module):
    """The user's network, with the `size` of its output."""

    def __init__(self, space: Space[Nest], example: Nest, config: Any) -> None:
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

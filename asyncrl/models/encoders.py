"""Networks from preprocessed observations to a vector of features. `Model.make_encoder` builds an
`Encoder`, or an `OwnEncoder` around the user's network if `model.encoder` is set."""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from asyncrl.data import Nest, leaves, map_nest
from asyncrl.errors import ConfigError
from asyncrl.models.config import ModelConfig
from asyncrl.models.nests import fill, outline
from asyncrl.models.observations import image_axes
from asyncrl.spaces import as_nest

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

_awaits_weights = contextvars.ContextVar("awaits_weights", default=False)


@contextlib.contextmanager
def awaiting_weights() -> Iterator[None]:
    """For building a model whose weights will be loaded. It skips orthogonal initialisation,
    which takes a tenth of a second and 20 MB for each copy of the Nature CNN."""
    token = _awaits_weights.set(True)
    try:
        yield
    finally:
        _awaits_weights.reset(token)


def initialised(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    """Give a layer orthogonal weights and a bias of 0, as PPO's published results assume."""
    if not _awaits_weights.get():
        nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer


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


class _CNN(nn.Module):
    """Maps `[rows, channels, height, width]` to `[rows, features]`."""

    def __init__(self, layers: list[nn.Module], shape: tuple[int, ...], features: int) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        size = self.convolutions(torch.zeros(1, *shape)).numel()
        self.linear = initialised(nn.Linear(size, features))

    def forward(self, images: Tensor) -> Tensor:
        # Flattened in the order that it has in memory, which needs no copy.
        return self.linear(self.convolutions(images).permute(0, 2, 3, 1).flatten(1)).relu_()


def nature(*shape: int) -> nn.Module:
    """The three convolutions of DQN (Mnih et al. 2015)."""
    layers: list[nn.Module] = []
    for sizes in [(shape[0], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]:
        layers += [initialised(nn.Conv2d(*sizes)), nn.ReLU(inplace=True)]
    return _CNN(layers, shape, 512)


def impala(*shape: int) -> nn.Module:
    """The deep ResNet of Espeholt et al. 2018."""
    layers: list[nn.Module] = []
    for inputs, channels in [(shape[0], 16), (16, 32), (32, 32)]:
        layers += [nn.Conv2d(inputs, channels, 3, padding=1), nn.MaxPool2d(3, 2, padding=1)]
        layers += [_Residual(channels), _Residual(channels)]
    return _CNN([*layers, nn.ReLU()], shape, 256)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu_())


CNNS = {"nature": nature, "impala": impala}


def _flatten(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(x.shape[0], -1)

"""The networks that `model.cnn` chooses from, which encoders use for each image. They map `[rows,
channels, height, width]` to `[rows, features]`."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def initialised(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    """Give a layer orthogonal weights and a bias of 0, as PPO's published results assume."""
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer


class _CNN(nn.Module):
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

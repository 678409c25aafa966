"""Networks from preprocessed observations to a vector of features."""

import itertools
import math

import torch
from torch import Tensor, nn

from asyncrl.data import Nest, leaves
from asyncrl.models.config import ModelConfig
from asyncrl.models.tanh import tanh


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """A layer with orthogonal weights and no bias to begin with, as PPO's results assume."""
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Encoder(nn.Module):
    """Joins the parts of an observation and runs `model.hidden` on them, giving `[rows, size]`."""

    def __init__(self, example: Nest, config: ModelConfig) -> None:
        super().__init__()
        widths = [self._join(example).shape[1], *config.hidden]
        self.layers = nn.ModuleList(linear(*pair) for pair in itertools.pairwise(widths))
        self.size = widths[-1]
        self._activation = {"tanh": tanh, "relu": torch.relu_}[config.activation]

    def forward(self, obs: Nest) -> Tensor:
        x = self._join(obs)
        for layer in self.layers:
            x = self._activation(layer(x))
        return x

    def _join(self, obs: Nest) -> Tensor:
        if isinstance(obs, Tensor):
            return obs if obs.ndim == 2 else obs.reshape(obs.shape[0], -1)
        return torch.cat([self._join(x) for _, x in leaves(obs)], 1)

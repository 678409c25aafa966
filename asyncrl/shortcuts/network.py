"""An MLP's forward and backward passes on numpy views of its parameters and their gradients."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.models.dense import activate, activation_backward


class Layer(NamedTuple):
    weight: np.ndarray
    """`[inputs, outputs]`."""
    bias: np.ndarray
    of_weight: Any = None
    """Where its gradient goes."""
    of_bias: Any = None


class Gradients:
    """One array for those of all the parameters, which each step overwrites."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        sizes = {parameter: parameter.numel() for parameter in parameters}
        flat = torch.zeros(sum(sizes.values()))
        pieces = zip(sizes, flat.split(list(sizes.values())), strict=True)
        self._views = {parameter: piece.view_as(parameter) for parameter, piece in pieces}
        self.flat = flat.numpy()

    def __getitem__(self, parameter: Tensor) -> np.ndarray:
        return self._views[parameter].numpy()

    def layer(self, linear: nn.Linear) -> Layer:
        weight, bias = linear.weight, linear.bias
        return Layer(view(weight).T, view(bias), self[weight].T, self[bias])

    def attach(self) -> None:
        for parameter, gradient in self._views.items():
            parameter.grad = gradient


class Network(NamedTuple):
    """What a head gives, and its gradient, are `[outputs, rows]`: numpy is slow on short rows."""

    hidden: Sequence[Layer]
    heads: Sequence[Layer]
    activation: str

    def forward(self, x: np.ndarray) -> list[Any]:
        """The input of each layer, which `backward` needs, and then the output of each head."""
        signals = [x]
        for layer in self.hidden:
            signals.append(x := activate(self.activation, x @ layer.weight, layer.bias))
        return [signals, *[head.weight.T @ x.T + head.bias[:, None] for head in self.heads]]

    def backward(self, signals: list[np.ndarray], *of_heads: np.ndarray) -> None:
        """Write the gradients of the parameters."""
        ones = np.ones(len(signals[0]), np.float32)
        for head, g in zip(self.heads, of_heads, strict=True):
            np.matmul(g, signals[-1], head.of_weight.T)
            np.matmul(g, ones, head.of_bias)
        g = self._of_features(of_heads)
        for i, layer in reversed(list(enumerate(self.hidden))):
            g = activation_backward(self.activation, g, signals[i + 1])
            np.matmul(signals[i].T, g, layer.of_weight)
            np.matmul(ones, g, layer.of_bias)
            if i:
                g = g @ layer.weight.T

    def of_input(self, signals: list[np.ndarray], *of_heads: np.ndarray) -> np.ndarray:
        g = self._of_features(of_heads)
        for layer, y in zip(self.hidden[::-1], signals[::-1], strict=False):
            g = activation_backward(self.activation, g, y) @ layer.weight.T
        return g

    def _of_features(self, of_heads: Sequence[np.ndarray]) -> np.ndarray:
        if len(of_heads) == 1:
            return np.dot(of_heads[0].T, self.heads[0].weight.T)
        return np.concatenate(of_heads).T @ np.concatenate([x.weight.T for x in self.heads])


def view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()

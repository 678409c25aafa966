"""An ensemble of action-value networks."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy, nn

from asyncrl import cpu
from asyncrl.models.dense import activate, activation_backward, again_in_torch, suits_numpy

_ON_INTEL = cpu.is_intel()


class Critics(nn.Module):
    """`count` MLPs of one shape. Each layer of them all is one batched matrix product.

    On one CPU thread they are a single autograd node that computes in numpy.
    """

    def __init__(self, count: int, inputs: int, hidden: list[int], activation: str) -> None:
        super().__init__()
        self.count, self._activation = count, activation
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in itertools.pairwise([inputs, *hidden, 1]):
            bound = before**-0.5  # As nn.Linear starts.
            self.weights.append(torch.empty(count, before, after).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, after).uniform_(-bound, bound))

    def forward(
        self,
        features: Tensor,
        action: Tensor,
        members: Tensor | slice | None = None,
        frozen: bool = False,
    ) -> Tensor:
        """`[members, rows]`. If `frozen`, gradients reach the inputs and not these weights."""
        parameters = [x for layer in zip(self.weights, self.biases, strict=True) for x in layer]
        if frozen:
            parameters = [each.detach() for each in parameters]
        if members is not None:
            parameters = [each[members] for each in parameters]
        x = torch.cat([features, action.reshape(len(features), -1)], 1)
        return (_Ensemble.apply if suits_numpy(x) else _in_torch)(self._activation, x, *parameters)


def _layers(parameters: Any) -> list[Any]:
    return list(zip(parameters[::2], parameters[1::2], strict=True))


def _in_torch(activation: str, x: Tensor, *parameters: Tensor) -> Tensor:
    *hidden, (last_weight, last_bias) = _layers(parameters)
    x = x.expand(len(last_weight), -1, -1)
    for weight, bias in hidden:
        x = getattr(torch.baddbmm(bias, x, weight), f"{activation}_")()
    if x.is_cpu and not _ON_INTEL:  # On AMD's, a product with one column takes six times as long.
        return (x * last_weight.mT).sum(-1) + last_bias.squeeze(-1)
    return torch.baddbmm(last_bias, x, last_weight).squeeze(-1)


class _Ensemble(torch.autograd.Function):
    """One member at a time, whose layers then stay in the CPU's cache."""

    @staticmethod
    def forward(ctx: Any, activation: str, *inputs: Tensor) -> Tensor:
        x, *arrays = [tensor.numpy() for tensor in inputs]
        ctx.activation, ctx.members, values = activation, [], []
        for member in zip(*arrays, strict=True):
            *hidden, (last_weight, last_bias) = layers = _layers(member)
            signals = [x]
            for weight, bias in hidden:
                signals.append(activate(activation, signals[-1] @ weight, bias))
            values.append(signals[-1] @ last_weight[:, 0] + last_bias[0])
            ctx.members.append((layers, signals))
        ctx.save_for_backward(*inputs)  # So that autograd notices if they are changed.
        return from_numpy(np.array(values))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, *parameters = inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *again_in_torch([_in_torch(ctx.activation, *inputs)], gradients, inputs)
        wants_x, learns = ctx.needs_input_grad[1], any(ctx.needs_input_grad[2:])
        of_x = np.zeros(x.shape, np.float32)
        results = [np.empty(each.shape, np.float32) for each in parameters if learns]
        for member, (g, (layers, signals)) in enumerate(
            zip(gradients[0].numpy(), ctx.members, strict=True)
        ):
            # Under a minimum, each row has a gradient in only one member.
            rows = slice(None) if g.all() else np.flatnonzero(g)
            g, signals = g[rows, None], [signal[rows] for signal in signals]
            for i, (weight, _) in reversed(list(enumerate(layers))):
                if learns:
                    np.matmul(signals[i].T, g, out=results[2 * i][member])
                    np.matmul(np.ones((1, len(g)), np.float32), g, out=results[2 * i + 1][member])
                if i:
                    g = activation_backward(ctx.activation, np.dot(g, weight.T), signals[i])
                elif wants_x:
                    of_x[rows] += g @ weight.T
        of_parameters = map(from_numpy, results) if learns else [None] * len(parameters)
        return None, from_numpy(of_x) if wants_x else None, *of_parameters

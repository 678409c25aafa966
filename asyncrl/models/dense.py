"""Fully connected hidden layers, and linear heads on top of them.

On one CPU thread they are a single autograd node that computes in numpy. For small layers that
saves much of the overhead, and on an AMD CPU numpy's tanh is nine times as fast as torch's.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.nn.functional import linear


def dense(x: Tensor, layers: Iterable[Any], activation: str, heads: Sequence[Any]) -> list[Tensor]:
    """For `[rows, inputs]`, the last hidden layer's output and then each head's."""
    hidden = list(layers)
    parameters = [tensor for layer in (*hidden, *heads) for tensor in (layer.weight, layer.bias)]
    usual = x.is_cpu and x.dtype is torch.float32 and all(p is not None for p in parameters)
    compute = _Dense.apply if hidden and usual and _suits_numpy() else _in_torch
    return list(compute(activation, len(hidden), x, *parameters))


def _suits_numpy() -> bool:
    """Whether tensors hold plain values, and nothing else is recording or changing operations."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.is_autocast_enabled("cpu")
        or torch.get_num_threads() > 1
    )


def _pairs(parameters: Sequence[Any]) -> list[tuple[Any, Any]]:
    return list(zip(parameters[::2], parameters[1::2], strict=True))


def _in_torch(activation: str, depth: int, x: Tensor, *parameters: Tensor) -> list[Tensor]:
    layers = _pairs(parameters)
    for layer in layers[:depth]:
        x = getattr(linear(x, *layer), activation)()
    return [x, *(linear(x, *head) for head in layers[depth:])]


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, depth: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, *arrays = (tensor.numpy() for tensor in inputs)
        layers, signals = _pairs(arrays), [x]
        for weight, bias in layers[:depth]:
            x = x @ weight.T
            x += bias
            signals.append(np.tanh(x, out=x) if activation == "tanh" else np.maximum(x, 0, out=x))
        ctx.activation, ctx.layers, ctx.signals = activation, layers, signals
        features = from_numpy(x)
        ctx.save_for_backward(features, *inputs)  # So that autograd notices if they are changed.
        ctx.set_materialize_grads(False)
        return features, *(from_numpy(x @ weight.T + bias) for weight, bias in layers[depth:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _, *inputs = ctx.saved_tensors
        signals, depth = ctx.signals, len(ctx.signals) - 1
        if torch.is_grad_enabled():  # These gradients will themselves be differentiated.
            outputs = _in_torch(ctx.activation, depth, *inputs)
            total: Any = [(y, g) for y, g in zip(outputs, gradients, strict=True) if g is not None]
            ys, gs = zip(*total, strict=True)
            needed = [x for x in inputs if x.requires_grad]
            found = iter(torch.autograd.grad(ys, needed, gs, create_graph=True, allow_unused=True))
            return None, None, *(next(found) if x.requires_grad else None for x in inputs)
        ones = np.ones(len(signals[0]), np.float32)
        results: list[Tensor | None] = [None] * (2 * len(ctx.layers))

        def back_through(i: int, g: np.ndarray) -> Any:
            results[2 * i] = from_numpy(g.T @ signals[min(i, depth)])
            results[2 * i + 1] = from_numpy(ones @ g)
            return np.dot(g, ctx.layers[i][0]) if i or ctx.needs_input_grad[2] else None

        g, *heads = (None if each is None else each.numpy() for each in gradients)
        for i, head in enumerate(heads, depth):
            if head is not None:
                g = back_through(i, head) if g is None else g + back_through(i, head)
        for i in reversed(range(depth if g is not None else 0)):
            y = signals[i + 1]
            slope = np.square(y) if ctx.activation == "tanh" else np.sign(y)
            if ctx.activation == "tanh":
                np.subtract(1, slope, out=slope)
            slope *= g
            g = back_through(i, slope)
        return None, None, None if g is None else from_numpy(g), *results

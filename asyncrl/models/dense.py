"""Towers of fully connected hidden layers, with linear heads on top.

On one CPU thread they are a single autograd node that computes in numpy. For small layers that
saves much of the overhead, and on an AMD CPU numpy's tanh is nine times as fast as torch's.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.nn.functional import linear


class Tower(NamedTuple):
    hidden: Sequence[Any]
    heads: Sequence[Any]


def dense(x: Tensor, activation: str, *towers: Tower) -> list[Tensor]:
    """For `[rows, inputs]`, each tower's last hidden output and then that of each of its heads."""
    layers = [layer for tower in towers for part in tower for layer in part]
    parameters = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
    sizes = [(len(hidden), len(heads)) for hidden, heads in towers]
    usual = all(p is not None for p in parameters) and all(depth for depth, _ in sizes)
    quick = usual and suits_numpy(x)
    return list((_apply_dense if quick else _in_torch)(activation, sizes, x, *parameters))


def suits_numpy(x: Tensor) -> bool:
    return is_plain(x) and torch.get_num_threads() == 1


def is_plain(x: Tensor) -> bool:
    """Whether tensors hold plain values, and nothing else is recording or changing operations."""
    return (
        x.is_cpu
        and x.dtype is torch.float32
        and not (
            torch.compiler.is_compiling()
            or torch._C._is_tracing()
            or torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
            or torch.is_autocast_enabled("cpu")
        )
    )


def activate(activation: str, y: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """In place."""
    y += bias
    return np.tanh(y, y) if activation == "tanh" else from_numpy(y).relu_().numpy()


def activation_backward(activation: str, g: np.ndarray, y: np.ndarray) -> np.ndarray:
    """From the gradient of an activation's output `y` to that of its input."""
    if activation != "tanh":
        return _RELU_BACKWARD(from_numpy(g), from_numpy(y), 0).numpy()
    lost = np.square(y)
    lost *= g
    return np.subtract(g, lost, lost)


def again_in_torch(outputs: Any, gradients: Any, inputs: Any) -> list[Tensor | None]:
    """The gradients of `inputs`, for when they will themselves be differentiated."""
    used: Any = [(y, g) for y, g in zip(outputs, gradients, strict=True) if g is not None]
    ys, gs = zip(*used, strict=True)
    needed = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(ys, needed, gs, create_graph=True, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]


def _regroup(sizes: list[tuple[int, int]], parameters: Sequence[Any]) -> list[Tower]:
    """Towers of (weight, bias) pairs."""
    pairs = zip(parameters[::2], parameters[1::2], strict=True)
    return [Tower(*[list(itertools.islice(pairs, n)) for n in size]) for size in sizes]


def _in_torch(activation: str, sizes: Any, x: Tensor, *parameters: Tensor) -> list[Tensor]:
    outputs = []
    for hidden, heads in _regroup(sizes, parameters):
        y = x
        for layer in hidden:
            y = getattr(linear(y, *layer), activation)()
        outputs += [y, *(linear(y, *head) for head in heads)]
    return outputs


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, sizes: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        x, *arrays = [tensor.numpy() for tensor in inputs]
        ctx.activation, ctx.sizes, ctx.towers = activation, sizes, []
        outputs, features = [], []
        for hidden, heads in _regroup(sizes, arrays):
            signals = [x]
            for weight, bias in hidden:
                signals.append(y := activate(activation, signals[-1] @ weight.T, bias))
            ctx.towers.append((hidden, heads, signals))
            features.append(from_numpy(y))
            outputs += [features[-1], *[from_numpy(y @ w.T + bias) for w, bias in heads]]
        ctx.save_for_backward(*inputs, *features)  # So that autograd notices if they are changed.
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors[: -len(ctx.towers)]
        if torch.is_grad_enabled():
            outputs = _in_torch(ctx.activation, ctx.sizes, *inputs)
            return None, None, *again_in_torch(outputs, gradients, inputs)
        given = iter([None if each is None else each.numpy() for each in gradients])
        of_x, results = None, []
        for tower in ctx.towers:
            g, of_parameters = _back(ctx.activation, tower, given, ctx.needs_input_grad[2])
            of_x = _plus(of_x, g)
            results += of_parameters
        return None, None, *[None if x is None else from_numpy(x) for x in (of_x, *results)]


def _back(activation: str, tower: Any, given: Any, wants_x: bool) -> tuple[Any, list[Any]]:
    """The gradients of one tower's input and parameters, taking its outputs' from `given`."""
    hidden, heads, signals = tower
    ones = np.ones(len(signals[0]), np.float32)
    g, of_heads = next(given), []
    for weight, _ in heads:
        head = next(given)
        of_heads += [None, None] if head is None else [head.T @ signals[-1], ones @ head]
        g = g if head is None else _plus(g, np.dot(head, weight))
    of_hidden = [None] * (2 * len(hidden))
    for i in reversed(range(len(hidden) if g is not None else 0)):
        g = activation_backward(activation, g, signals[i + 1])
        of_hidden[2 * i : 2 * i + 2] = g.T @ signals[i], ones @ g
        g = g @ hidden[i][0] if i or wants_x else None
    return g, of_hidden + of_heads


def _plus(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first + second


# Past the Python wrapper, which serves only the transforms that `suits_numpy` rules out.
_apply_dense = super(torch.autograd.Function, _Dense).apply
_RELU_BACKWARD = torch.ops.aten.threshold_backward.default

"""A fully connected layer for the thousands of inputs that follow convolutions."""

from typing import Any

import torch
from torch import Tensor, nn

from asyncrl import cpu
from asyncrl.models.dense import is_plain

_MKL_IS_SLOW = torch.backends.mkl.is_available() and not cpu.is_intel()


class WideLinear(nn.Linear):
    """On an AMD CPU it multiplies with oneDNN, as convolutions do, in two thirds of MKL's time."""

    def forward(self, input: Tensor) -> Tensor:
        quick = _MKL_IS_SLOW and is_plain(input) and input.ndim == 2 and len(input) > 1
        return _Product.apply(input, self.weight) + self.bias if quick else super().forward(input)


class _Product(torch.autograd.Function):
    """`x @ y.T`. Its gradients are such products too, so they can be differentiated in turn."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(x, y)
        # oneDNN copies its second operand into a layout of its own, so that should be the smaller.
        if x.numel() < y.numel() and y.is_contiguous():
            return _linear(y, x).T.contiguous()
        return _linear(x, y)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, y), (wants_x, wants_y) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _Product.apply(g, y.T) if wants_x else None,
            _Product.apply(g.T, x.T) if wants_y else None,
        )


def _linear(x: Tensor, y: Tensor) -> Tensor:
    y = y if y.T.is_contiguous() else y.contiguous()  # Other strides take oneDNN's slowest path.
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), y, None, "none", [], "")

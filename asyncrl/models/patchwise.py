"""A convolution for small images of many channels, whose weights' gradient is matrix products."""

from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.models.dense import is_plain

_ONEDNN_IS_SLOW = (
    torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"
)
_LEAST_ROWS = 128
"""With fewer, the products are too small to repay their calls."""


class PatchwiseConv(nn.Conv2d):
    """Without AVX-512, oneDNN takes a third longer over that gradient than MKL's products do."""

    def forward(self, input: Tensor) -> Tensor:
        quick = _ONEDNN_IS_SLOW and torch.is_grad_enabled() and is_plain(input) and input.ndim == 4
        simple = (self.padding, self.dilation, self.groups) == ((0, 0), (1, 1), 1)
        if quick and simple and len(input) >= _LEAST_ROWS:
            return _Convolution.apply(input, self.weight, self.bias, self.stride)
        return super().forward(input)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return torch.conv2d(x, weight, bias, stride)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        # torch's own gradient can be differentiated in turn, and mapped over.
        own = wants_weight and is_plain(g) and not torch.is_grad_enabled()
        wanted = wants_x, wants_weight and not own, False
        of_x, of_weight, _ = torch.ops.aten.convolution_backward(
            g, x, weight, None, ctx.stride, (0, 0), (1, 1), False, (0, 0), 1, wanted
        )
        if own:
            of_weight = _of_weight(g, x, weight.shape, ctx.stride)
        return of_x, of_weight, g.sum((0, 2, 3)) if wants_bias else None, None


def _of_weight(g: Tensor, x: Tensor, shape: torch.Size, stride: tuple[int, int]) -> Tensor:
    """With channels last, one line of a patch is contiguous, so it is multiplied where it lies."""
    outputs, channels, height, width = shape
    g, x = (each.permute(0, 2, 3, 1).contiguous() for each in (g, x))
    lines = x.flatten(2).unfold(2, width * channels, stride[1] * channels).permute(1, 2, 0, 3)
    sums = g.new_zeros(height, g.shape[2], outputs, width * channels)
    for y, of_line in enumerate(g.permute(1, 2, 3, 0)):
        for dy, total in enumerate(sums):
            total.baddbmm_(of_line, lines[y * stride[0] + dy])
    of_weight = sums.sum(1).transpose(0, 1).contiguous()
    return of_weight.view(outputs, height, width, channels).permute(0, 3, 1, 2)

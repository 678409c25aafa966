"""tanh for hidden layers. On an AMD CPU, numpy's is nine times as fast as torch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

# With fewer elements, a Python autograd function costs more than it saves.
_WORTH_A_FUNCTION = 8192


def tanh(x: Tensor) -> Tensor:
    """Takes the fresh output of a layer, which it may overwrite."""
    if x.is_cpu and x.dtype is torch.float32 and _is_eager():
        if not x.requires_grad:
            return _overwrite(x)
        if x.numel() >= _WORTH_A_FUNCTION:
            return _Tanh.apply(x)
    return x.tanh()


def _is_eager() -> bool:
    """Whether tensors hold real values, and nothing is recording the operations on them."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _overwrite(x: Tensor) -> Tensor:
    array = x.numpy()
    np.tanh(array, out=array)
    return x


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(_overwrite(x))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward.default(gradient, *ctx.saved_tensors)

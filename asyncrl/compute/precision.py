"""Contexts in which Learners and inference run forward passes, to apply the `precision` setting."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from asyncrl.errors import ConfigError

Precision = Literal["auto", "float32", "tf32", "bf16"]

# A layer with fewer outputs than these gains little by bf16, and is likely to be a head.
_WIDE = 128
_MANY_CHANNELS = 16


def cpu_has_bf16() -> bool:
    """Whether the CPU computes bf16 itself. Others emulate it, at a tenth of float32's speed."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def resolve_precision(precision: str, device: str, large: bool = False) -> str:
    """Decide `auto`, and replace TF32 on a CPU. A `large` model gains from bf16 on a CPU."""
    if precision not in get_args(Precision):
        raise ConfigError(f"precision={precision} is not one of {', '.join(get_args(Precision))}.")
    if precision == "auto" and device == "cpu" and large and cpu_has_bf16():
        return "bf16"
    if precision in ("auto", "tf32"):
        return "float32" if device == "cpu" else "tf32"
    return precision


@contextlib.contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 within this context.

    torch has an old and a new setting for it, and reading the old one raises if they disagree. So
    this reads only the new one, and writes both, because the compiler still reads the old one.
    """
    cudnn: Any = torch.backends.cudnn
    operations = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn

    def write(precisions: list[str]) -> None:
        torch.backends.cuda.matmul.allow_tf32 = precisions[0] == "tf32"
        cudnn.allow_tf32 = precisions[1] == "tf32"
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision

    before = [operation.fp32_precision for operation in operations]
    try:
        write(["tf32" if allowed else "ieee"] * len(operations))
        yield
    finally:
        write(before)


def computing_in(precision: str) -> contextlib.AbstractContextManager[object]:
    """A context for forward passes. Their backward passes use the same precision by themselves."""
    return _WideLayersInBf16() if precision == "bf16" else contextlib.nullcontext()


class Float32Linear(nn.Linear):
    """An `nn.Linear` that stays in float32 however wide it is. Use it for a head."""

    def forward(self, x: Tensor) -> Tensor:
        # `precision=bf16` changes `functional.linear`, and not the operator behind it.
        return torch.ops.aten.linear.default(x, self.weight, self.bias)


class _WideLayersInBf16(TorchFunctionMode):
    """Wide layers multiply in bf16, and give float32.

    `torch.autocast` would also round narrow layers, which are a model's heads, and would hand
    bf16 tensors to code that was written for float32.
    """

    def __torch_function__(
        self, function: Callable[..., Tensor], types: object, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        kwargs = kwargs or {}
        if function is functional.linear:
            return _linear(*args, **kwargs)
        if function is torch.baddbmm and not kwargs:
            return _batched_linear(*args)
        if function in _CONVOLUTIONS:
            return _convolution(function, *args, **kwargs)
        return function(*args, **kwargs)


_CONVOLUTIONS = functional.conv1d, functional.conv2d, functional.conv3d


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (_are_float32(input, weight) and weight.ndim == 2 and weight.shape[0] >= _WIDE):
        return functional.linear(input, weight, bias)
    product = functional.linear(input.bfloat16(), weight.bfloat16()).float()
    return product if bias is None else product + bias


def _batched_linear(bias: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    if not (_are_float32(input, weight) and weight.shape[-1] >= _WIDE):
        return torch.baddbmm(bias, input, weight)
    return torch.bmm(input.bfloat16(), weight.bfloat16()).float() + bias


def _convolution(
    function: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: object,
) -> Tensor:
    if not (_are_float32(input, weight) and weight.shape[0] >= _MANY_CHANNELS):
        return function(input, weight, bias, *args, **kwargs)
    bias = None if bias is None else bias.bfloat16()
    input, weight = input.bfloat16(), weight.bfloat16()
    if function is functional.conv2d and not kwargs and _can_fold(input, weight, args):
        down, across = args[0]
        input, weight = (_folded(x, across) for x in (input, weight))
        args = ((down, 1),)
    return function(input, weight, bias, *args, **kwargs).float()


def _can_fold(images: Tensor, weight: Tensor, options: tuple[Any, ...]) -> bool:
    """`options` are the stride, padding, dilation and groups, as `nn.Conv2d` gives them."""
    if not (images.is_cpu and weight.requires_grad and options[1:] == ((0, 0), (1, 1), 1)):
        return False
    across = options[0][1] if isinstance(options[0], tuple) and len(options[0]) == 2 else 1
    fits = across > 1 and not (images.shape[-1] % across or weight.shape[-1] % across)
    return fits and images.ndim == 4 and images.stride(1) == 1


def _folded(x: Tensor, columns: int) -> Tensor:
    """View neighbouring columns as further channels of one, so that a stride over them becomes 1.

    The convolution is the same, and oneDNN is quicker at its gradients.
    """
    return x.permute(0, 2, 3, 1).unflatten(2, (-1, columns)).flatten(3).permute(0, 3, 1, 2)


def _are_float32(input: Tensor, weight: Tensor) -> bool:
    """False for a model that chooses its own dtypes or its own autocast, which is left alone."""
    own_choice = torch.is_autocast_enabled(input.device.type)
    return input.dtype == weight.dtype == torch.float32 and not own_choice

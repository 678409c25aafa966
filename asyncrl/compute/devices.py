"""Which device a part computes on, and in which precision."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, Literal, get_args

import torch

from asyncrl.errors import ConfigError

Precision = Literal["auto", "float32", "tf32", "bf16"]


def count_of(kind: str) -> int:
    """The devices of one kind that torch finds."""
    module = getattr(torch, kind, None)
    return module.device_count() if module and module.is_available() else 0


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def check_name(device: str) -> None:
    """A back end that has been registered with torch is as good as `cuda`."""
    parts = re.fullmatch(r"(\w+)(:\d+)?", device)
    accelerator = parts and parts[1] != "cpu" and getattr(torch, parts[1], None)
    if device not in ("auto", "cpu") and not hasattr(accelerator, "mem_get_info"):
        raise ConfigError(f"device={device} is not a valid choice. Use auto, cpu, cuda or cuda:N.")


def deal(device: str, number: int) -> str:
    """That of part `number`. Parts take the GPUs in turn, unless `device` names one."""
    return device if device == "cpu" or ":" in device else f"{device}:{number % count_of(device)}"


def resolve_precision(precision: str, device: str) -> str:
    """A CPU has no TF32."""
    if precision not in get_args(Precision):
        raise ConfigError(f"precision={precision} is not one of {', '.join(get_args(Precision))}.")
    if precision in ("auto", "tf32"):
        return "float32" if device == "cpu" else "tf32"
    return precision


def select(device: torch.device) -> None:
    """Make it this thread's, or pinned memory would start a context on the first GPU too."""
    if device.type != "cpu" and device.index is not None:
        torch.get_device_module(device).set_device(device.index)


def free_bytes(device: torch.device) -> int:
    return torch.get_device_module(device).mem_get_info(device)[0]


@contextlib.contextmanager
def using(device: torch.device, precision: str) -> Iterator[None]:
    """Within this the device is the current one, and its products may use TF32 if asked."""
    if device.type == "cpu":
        yield
        return
    flags: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
    before = [each.allow_tf32 for each in flags]
    try:
        for each in flags:
            each.allow_tf32 = precision != "float32"
        with torch.get_device_module(device).device(device):
            yield
    finally:
        for each, allowed in zip(flags, before, strict=True):
            each.allow_tf32 = allowed


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    """For forward passes. Weights and optimisers stay float32."""
    if precision != "bf16":
        return contextlib.nullcontext()
    # A weight that is cached under `no_grad` would get no gradient from its later uses.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)

"""Checks the `device` setting, and assigns and selects the device that each process computes on."""

import contextlib
import re
from collections.abc import Iterator

import torch

from asyncrl.compute.precision import allowing_tf32
from asyncrl.errors import ConfigError


def count_of(kind: str) -> int:
    """How many devices of a kind, such as `cuda`, torch finds."""
    module = getattr(torch, kind, None)
    return module.device_count() if module and module.is_available() else 0


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def check_name(device: str) -> None:
    """Refuse an unknown device. Any back end that is registered with torch is accepted."""
    parts = re.fullmatch(r"(\w+)(:\d+)?", device)
    accelerator = parts and parts[1] != "cpu" and getattr(torch, parts[1], None)
    if device not in ("auto", "cpu") and not hasattr(accelerator, "mem_get_info"):
        raise ConfigError(f"device={device} is not a valid choice. Use auto, cpu, cuda or cuda:N.")


def deal(device: str, number: int, gpus: int | None = None) -> str:
    """The device for process `number`. Processes take the GPUs in turn, unless `device` is one.

    `gpus` is how many there are, if that is on another machine.
    """
    if device == "cpu" or ":" in device:
        return device
    return f"{device}:{number % (gpus or count_of(device))}"


def select(device: torch.device) -> None:
    """Make it this thread's device, or pinned memory would start a context on the first GPU too."""
    if device.type != "cpu" and device.index is not None:
        torch.get_device_module(device).set_device(device.index)


def free_bytes(device: torch.device) -> int:
    return torch.get_device_module(device).mem_get_info(device)[0]


def using(device: torch.device, precision: str) -> contextlib.AbstractContextManager[None]:
    """Within this the device is the current one, and its products may use TF32 if asked."""
    return contextlib.nullcontext() if device.type == "cpu" else _using(device, precision)


@contextlib.contextmanager
def _using(device: torch.device, precision: str) -> Iterator[None]:
    with allowing_tf32(precision != "float32"), torch.get_device_module(device).device(device):
        yield

"""Keeps a language model's attention away from cuDNN, which builds a plan for each new shape.

On recent GPUs torch tries cuDNN first, and nearly every pass of a language model has a new shape.
"""

import threading

import torch
from torch import nn


class _CudnnSwitch:
    """torch has one switch for the whole process, so it is off only while some pass is under way.

    `sdpa_kernel` would not do: when the passes of two threads overlap, the first to end would turn
    cuDNN on under the other, and the last to end would leave it off.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: set[int] = set()
        self._was_on = True

    def begin_pass(self) -> None:
        with self._lock:
            if not self._threads:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._threads.add(threading.get_ident())

    def end_pass(self) -> None:
        with self._lock:
            if self._threads == {threading.get_ident()}:
                torch.backends.cuda.enable_cudnn_sdp(self._was_on)
            self._threads.discard(threading.get_ident())


_SWITCH = _CudnnSwitch()


def avoid_cudnn_attention(network: nn.Module) -> None:
    """This holds for every call of `network`. A backward pass uses the kernel of its forward."""
    network.register_forward_pre_hook(_before_pass)
    network.register_forward_hook(_after_pass, always_call=True)


def _before_pass(*_: object) -> None:
    _SWITCH.begin_pass()


def _after_pass(*_: object) -> None:
    _SWITCH.end_pass()

"""What a Learner asks of the other ranks of its group, answered for one that has none."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from asyncrl.compute.transfers import on_host
from asyncrl.data import Batch, length


def size_of(batch: Batch) -> int:
    """The steps that a mean over the batch is of."""
    if "valid" in batch:
        return int(on_host(torch.as_tensor(batch.valid)).sum())
    return batch.reward.numel() if "reward" in batch else length(batch)


class Solo:
    """A Learner on its own."""

    def whole(self, own: dict[str, Batch]) -> dict[str, Batch]:
        """What the normalisers learn from. In a group, only the first rank has any."""
        return own

    def agree(self, own: dict[str, Batch], modules: dict[str, Any], abort: bool) -> list[str]:
        """The ids of the modules that some rank has a batch for. Empty if some rank aborts."""
        return list(own)

    def share(self, module_id: str | None) -> float:
        """This rank's part of the batches that were last agreed on."""
        return 1.0

    def pooling(self, learner: Any) -> contextlib.AbstractContextManager[None]:
        """Within this, `Batch.standardize` is over the batches of all ranks."""
        return contextlib.nullcontext()

    def average_gradients(self, parameters: dict[str, list[Tensor]]) -> None:
        pass

    def copy_buffers(self, modules: dict[str, Any]) -> None:
        """From the first rank to the others."""

    def equalize(self, learner: Any) -> None:
        """Give the other ranks whatever differs in the state of the first."""

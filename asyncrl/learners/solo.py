"""The calls that a Learner makes to the other processes, or ranks, of a `LearnerGroup`. `Solo`
answers them for a Learner that trains alone, and a group replaces it with a subclass."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from asyncrl.compute.transfers import on_host
from asyncrl.data import Batch, length


def size_of(batch: Batch) -> int:
    """The number of steps that a mean over the batch counts."""
    if "valid" in batch:
        return int(on_host(torch.as_tensor(batch.valid)).sum())
    return batch.reward.numel() if "reward" in batch else length(batch)


class Solo:
    def gather(self, own: dict[str, Batch], fields: Collection[str]) -> list[dict[str, Batch]]:
        """On the first rank, every rank's batches with at least these fields. Elsewhere, none."""
        return [own]

    def in_turn(self, modules: dict[str, Any]) -> Iterator[None]:
        """Yield once on each rank, in their order. Each hands its modules' buffers to the rest."""
        yield

    def agree(self, own: dict[str, Batch], modules: dict[str, Any], abort: bool) -> list[str]:
        """The ids of the modules that some rank has a batch for. Empty if some rank aborts."""
        return list(own)

    def share(self, module_id: str | None) -> float:
        """This rank's share of the steps in the batches that were last agreed on."""
        return 1.0

    def pooling(self, learner: Any) -> contextlib.AbstractContextManager[None]:
        """Within this, `Batch.standardize` is over the batches of all ranks."""
        return contextlib.nullcontext()

    def average_gradients(self, parameters: dict[str, list[Tensor]]) -> None:
        """Replace each gradient by its mean over the ranks."""

    def copy_buffers(self, modules: dict[str, Any]) -> None:
        """Copy the modules' buffers from the first rank to the others."""

    def equalize(self, learner: Any) -> None:
        """Give the other ranks whatever differs in the state of the first."""

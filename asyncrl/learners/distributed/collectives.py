"""What a Learner agrees on with the other ranks of its group, if it has any."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from asyncrl.compute.transfers import on_host
from asyncrl.data import OVER_RANKS, Batch
from asyncrl.learners.distributed.equality import Equalizer
from asyncrl.learners.distributed.link import Link
from asyncrl.learners.solo import Solo, size_of


class Ranks(Solo):
    """Every rank makes the same collective calls in the same order, whatever data it has."""

    def __init__(self, link: Link, equalize: bool) -> None:
        self._equalizer = Equalizer(link) if equalize else None
        self._link = link
        self._shares: dict[str | None, float] = {}
        self._everywhere: set[str | None] = set()

    def gather(self, own: dict[str, Batch], fields: Collection[str]) -> list[dict[str, Batch]]:
        if self._link.rank:
            chosen = {k: {x: on_host(own[k][x]) for x in fields if x in own[k]} for k in own}
            self._link.send(0, chosen)
            return []
        others = map(self._link.receive, range(1, self._link.count))
        return [own, *({key: Batch(x) for key, x in each.items()} for each in others)]

    def in_turn(self, modules: dict[str, Any]) -> Iterator[None]:
        for rank in range(self._link.count):
            if rank == self._link.rank:
                yield
            self.copy_buffers(modules, rank)

    def agree(self, own: dict[str, Batch], modules: dict[str, Any], abort: bool) -> list[str]:
        sizes = {key: size_of(own[key]) if key in own else 0 for key in modules}
        mine = [[size, key in own] for key, size in sizes.items()] + [[sum(sizes.values()), abort]]
        *totals, (total, aborts) = self._link.sum(torch.tensor(mine)).tolist()
        overall = sum(sizes.values()) / (total or 1)
        self._shares, holders = {None: overall}, {}
        for key, (size, count) in zip(modules, totals, strict=True):
            # A module with no batch can still get gradients from a joint loss.
            self._shares[key] = sizes[key] / size if size else overall
            holders[key] = count
        self._everywhere = {key for key, count in holders.items() if count == self._link.count}
        if set(holders.values()) <= {0, self._link.count}:
            self._everywhere.add(None)
        return [] if aborts else [key for key, count in holders.items() if count]

    def share(self, module_id: str | None) -> float:
        return self._shares[module_id]

    @contextlib.contextmanager
    def pooling(self, learner: Any) -> Iterator[None]:
        def pool(mean: Tensor) -> Tensor:
            if learner.module_id not in self._everywhere:
                return mean  # A rank that has no batch would never join in.
            return self._link.sum(mean.detach() * self._shares[learner.module_id])

        OVER_RANKS.pool = pool
        try:
            yield
        finally:
            OVER_RANKS.pool = None

    def average_gradients(self, parameters: dict[str, list[Tensor]]) -> None:
        """Average them in one message. A gradient that no rank has stays None."""
        shares = {p: self._shares[key] for key, each in parameters.items() for p in each}
        if not shares:
            return
        parts = [torch.zeros_like(p) if p.grad is None else p.grad * x for p, x in shares.items()]
        flags = parts[0].new_tensor([p.grad is not None for p in shares])
        flat = self._link.sum(torch.cat([*(part.reshape(-1) for part in parts), flags]))
        *sums, used = flat.split([*(part.numel() for part in parts), len(flags)])
        for parameter, part, total, flag in zip(shares, parts, sums, used.tolist(), strict=True):
            parameter.grad = part.copy_(total.view(part.shape)) if flag else None

    def equalize(self, learner: Any) -> None:
        if self._equalizer:
            self._equalizer.equalize(learner)

    def note_call(self, learner: Any) -> None:
        if self._equalizer:
            self._equalizer.note_call(learner)

    def copy_buffers(self, modules: dict[str, Any], source: int = 0) -> None:
        buffers = [buffer for model in modules.values() for buffer in model.buffers()]
        if buffers:
            flat = self._link.broadcast(
                torch.cat([x.reshape(-1).double() for x in buffers]), source
            )
            sizes = [buffer.numel() for buffer in buffers]
            for buffer, values in zip(buffers, flat.split(sizes), strict=True):
                buffer.copy_(values.view(buffer.shape))

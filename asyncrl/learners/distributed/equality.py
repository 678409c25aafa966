"""Keeps every rank's state that of rank 0, which is the one that is saved and acts."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from asyncrl.compute.transfers import download
from asyncrl.learners.distributed.link import Link
from asyncrl.learners.optimizers import parameters_of

_DEPTH = 3
"""A part of a state is so many keys deep, like one weight of one module."""
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

Parts = dict[tuple[Any, ...], Any]


class Equalizer:
    """The ranks compare checksums of their states, and only the parts that differ are sent."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._stepped: dict[Any, int] = {}
        """Checksums of what a subclass's own optimisers step, from when the ranks were equal."""

    def equalize(self, learner: Any) -> None:
        """Every rank calls this at the same point."""
        parts = dict(_split(learner.state_dict(), ()))
        checksums, stepped = _checksums(parts), _checksums_of_stepped(learner)
        if self._link.rank == 0:
            for rank in range(1, self._link.count):
                theirs = self._link.receive(rank)
                differing = {k: x for k, x in parts.items() if theirs.get(k) != checksums[k]}
                reply = None if theirs == checksums else (list(parts), differing, stepped)
                self._link.send(rank, reply)
            return
        self._link.send(0, checksums)
        if reply := self._link.receive(0):
            paths, differing, theirs = reply
            for name, checksum in stepped.items():
                if checksum not in (theirs.get(name), self._stepped.get(name)):
                    raise _stepped_alone(learner, name)
            _load(learner, _join({k: differing[k] if k in differing else parts[k] for k in paths}))
            stepped = theirs
        self._stepped = stepped

    def note_call(self, learner: Any) -> None:
        """A method that was called on every rank may have changed those weights."""
        self._stepped = _checksums_of_stepped(learner)


def _stepped_alone(learner: Any, name: str) -> RuntimeError:
    """Copying rank 0's weights would throw away what the other shards have taught them."""
    return RuntimeError(
        f"The learner ranks differ in the weights that {type(learner).__name__}.{name} steps, "
        "since each rank has only its own shard's gradients. Make that network an "
        "asyncrl.Auxiliary, return its optimiser from make_optimizer, or set learners.count=1."
    )


def _load(learner: Any, state: dict[str, Any]) -> None:
    if odd := state["modules"].keys() ^ learner.modules.keys():
        raise RuntimeError(
            f"Only some learner ranks have the module {min(odd)!r}. Call add_module or "
            "remove_module on the LearnerGroup, and not on one rank's Learner."
        )
    learner.load_state_dict(state)


def _split(state: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(state, dict) and state and len(path) < _DEPTH:
        for key, value in state.items():
            yield from _split(value, (*path, key))
    else:
        yield path, state


def _join(parts: Parts) -> dict[str, Any]:
    state: dict[str, Any] = {}
    for (*parents, last), value in parts.items():
        holder = state
        for key in parents:
            holder = holder.setdefault(key, {})
        holder[last] = value
    return state


def _checksums_of_stepped(learner: Any) -> dict[Any, int]:
    optimizers = learner._own_attributes().attributes.changes().optimizers
    return _checksums({name: parameters_of(x) for name, x in optimizers.items()})


def _checksums(parts: dict[Any, Any]) -> dict[Any, int]:
    """A tensor on a device is summed there, and all the sums come back for one wait."""
    checksums, sums = dict.fromkeys(parts, 0), []
    for path, part in parts.items():
        for leaf in _leaves(part):
            if isinstance(leaf, Tensor) and not leaf.is_cpu:
                bits = leaf.detach().contiguous().view(-1)
                sums.append((path, bits.view(_INTEGERS[min(leaf.element_size(), 4)]).sum()))
            else:
                checksums[path] = zlib.crc32(_bytes_of(leaf), checksums[path])
    totals = download(torch.stack([x for _, x in sums])).numpy() if sums else ()
    for (path, _), total in zip(sums, totals, strict=True):
        checksums[path] = zlib.crc32(total.tobytes(), checksums[path])
    return checksums


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        yield len(value)
        for item in value.items() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _bytes_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().contiguous().view(-1).view(torch.uint8).numpy().data
    return leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode()

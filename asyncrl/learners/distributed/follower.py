"""A rank other than the first, and the folder in which the ranks of a group meet.

Whatever must be pickled is a file there, so only those who may write to the folder can have a rank
run code.
"""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from asyncrl.compute import devices
from asyncrl.data import Batch, leaves
from asyncrl.errors import Unavailable
from asyncrl.learners.distributed.collectives import Ranks
from asyncrl.learners.distributed.link import Link
from asyncrl.learners.learner import Learner, as_given
from asyncrl.rpc.tracebacks import describe
from asyncrl.runs.files import PathLike, replacing

POLL = 0.02

ShardOf = Callable[[Any], dict[str, Batch]]
"""Gives a rank's batches by module id, from what rank 0 has sent in their place."""


class GroupSpec(NamedTuple):
    """What each rank starts from."""

    algorithm: Callable[..., Learner]
    modules: Any
    config: Any
    device: str
    ranks: int
    timeout: float
    loopback: bool
    seed: int
    equalize: bool

    def build(self, rank: int) -> Learner:
        devices.select(torch.device(device := devices.deal(self.device, rank)))
        return self.algorithm(self.modules, self.config, device)

    def connect(self, folder: Path, rank: int) -> Link:
        cuda = devices.kind_of(self.device) == "cuda"
        return Link(folder, rank, self.ranks, self.timeout, self.loopback, cuda)


def post(path: Path, value: object) -> None:
    with replacing(path, durable=False) as file:
        torch.save(value, file, pickle_module=cloudpickle)


def fetch(path: Path) -> Any:
    """Tensors arrive on the CPU. On the sender's GPU, they would start a context there."""
    return torch.load(path, map_location="cpu", weights_only=False)


def follow(folder: PathLike, rank: int, shard_of: ShardOf = lambda sent: sent) -> None:
    """Do as the first rank says until it closes the group. Any other end is reported to it."""
    folder, link = Path(folder), None
    folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        _wait_for(folder / "spec")
        # Before the spec imports the user's code, which may use the current device.
        devices.select(torch.device(devices.deal(fetch(folder / "device"), rank)))
        spec = fetch(folder / "spec")
        if not 0 < rank < spec.ranks:
            raise ValueError(f"rank={rank} must be from 1 to {spec.ranks - 1}.")
        torch.manual_seed(spec.seed + rank)
        learner = spec.build(rank)
        (folder / f"ready-{rank}").touch()
        _wait_for(folder / "go")
        link = spec.connect(folder, rank)
        learner._ranks = ranks = Ranks(link, spec.equalize)
        while True:
            link.send(0, _obey(learner, ranks, folder, shard_of, *link.receive(0, patient=True)))
    except Exception as error:
        lost = isinstance(error, Unavailable)
        if lost and _closed(folder):
            return
        with contextlib.suppress(OSError):
            post(folder / f"report-{rank}", None if lost else describe(error))
        raise
    finally:
        if link:
            link.close(orderly=(folder / "orderly").exists())


def _obey(
    learner: Learner,
    ranks: Ranks,
    folder: Path,
    shard_of: ShardOf,
    method: str | None,
    payload: Any,
) -> Any:
    """Do what rank 0 asks. With no method, only take on what has changed on rank 0."""
    if method is None:
        return ranks.equalize(learner)
    if method == "update":
        shard, is_named, learner.progress = payload
        shard = shard_of(shard) if is_named else {key: Batch(x) for key, x in shard.items()}
        ranks.equalize(learner)
        return train_on(learner, shard)
    result = getattr(learner, method)(*fetch(folder / "arguments") if payload else ())
    ranks.note_call(learner)
    return result


def train_on(
    learner: Learner, shard: dict[str, Batch], *abort: Callable[[], bool]
) -> tuple[dict[str, float], dict[str, int]]:
    """One rank's part of an update. It gives the metrics, and the shard's size by module id."""
    sizes = {}
    for key, batch in shard.items():
        sizes[key] = next(leaves(batch.get("reward", batch)))[1].shape[learner.shard_axis(batch)]
    return learner.update(as_given(shard), *abort), sizes


def _wait_for(path: Path) -> None:
    while not path.exists():
        if _closed(path.parent):
            raise Unavailable
        time.sleep(POLL)


def _closed(folder: Path) -> bool:
    return (folder / "closed").exists() or not folder.exists()

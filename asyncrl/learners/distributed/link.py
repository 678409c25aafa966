"""One rank's connection to the others, over torch.distributed."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from asyncrl.errors import Unavailable
from asyncrl.internals import GlooOptions, with_fields
from asyncrl.rpc import codec

_FOR_EVER = timedelta(days=3650)


class Link:
    """Gloo carries messages and CPU tensors, and NCCL those on GPUs. Nothing is unpickled.

    The groups are its own and not torch's global one, so they leave a user's alone.
    """

    def __init__(
        self, folder: Path, rank: int, count: int, timeout: float, loopback: bool, cuda: bool
    ) -> None:
        self.rank, self.count = rank, count
        distributed: Any = torch.distributed
        gloo, limit = distributed.ProcessGroupGloo, timedelta(seconds=timeout)
        store = distributed.FileStore(str(folder / "store"), -1)
        store.set_timeout(limit)
        options = with_fields(
            GlooOptions(), timeout=limit, devices=[gloo.create_device("127.0.0.1")] * loopback
        )
        self._groups = {"cpu": gloo(store, rank, count, options if loopback else limit)}
        self._limit = limit
        if cuda:
            # Or NCCL's watchdog would end the process before a failed call could raise.
            os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
            if loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            options = with_fields(distributed.ProcessGroupNCCL.Options(), timeout=limit)
            store = distributed.PrefixStore("nccl", store)
            self._groups["cuda"] = distributed.ProcessGroupNCCL(store, rank, count, options)

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace the tensor with its sum over all ranks."""
        return self._collective("allreduce", tensor)

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Replace the tensor with that of the rank `source`."""
        options = torch.distributed.distributed_c10d.BroadcastOptions()
        options.rootRank = source
        return self._collective("broadcast", tensor, options)

    def send(self, rank: int, value: object) -> None:
        buffers: list[codec.Buffer] = []
        header, message = codec.encode(value, buffers), bytearray()
        msgspec.msgpack.Encoder().encode_into([header, [x.data for x in buffers]], message)
        for part in torch.tensor([len(message)]), torch.frombuffer(message, dtype=torch.uint8):
            _finish(functools.partial(self._transfer, "send", part, rank))

    def receive(self, rank: int, patient: bool = False) -> Any:
        size = torch.tensor([0])
        _finish(lambda: self._transfer("recv", size, rank, *[_FOR_EVER] * patient))
        message = torch.empty(int(size), dtype=torch.uint8)
        _finish(lambda: self._transfer("recv", message, rank))
        return codec.decode(*msgspec.msgpack.decode(message.numpy().data))

    def close(self, orderly: bool = False) -> None:
        """The others' calls then fail at once. `orderly` says that every rank is idle and closes.

        NCCL's `shutdown` waits for calls in flight, so after a failure it takes `abort`.
        """
        self._groups.pop("cpu", None)  # First, since this is what wakes the idle ranks.
        if group := self._groups.pop("cuda", None):
            (group.shutdown if orderly else group.abort)()

    def _collective(self, name: str, tensor: Tensor, *options: object) -> Tensor:
        """Without a time-out, NCCL's `wait` returns at once and never raises."""
        carried = tensor if tensor.is_cuda else tensor.cpu()
        start = getattr(self._groups[carried.device.type], name)
        _finish(lambda: start([carried], *options).wait(self._limit))
        return tensor if carried is tensor else tensor.copy_(carried)

    def _transfer(self, way: str, tensor: Tensor, rank: int, *timeout: timedelta) -> None:
        getattr(self._groups["cpu"], way)([tensor], rank, 0).wait(*timeout)


def _finish(work: Callable[[], Any]) -> None:
    try:
        work()
    except RuntimeError as error:
        raise Unavailable(f"The link to another rank was lost: {str(error)[:300]}") from None

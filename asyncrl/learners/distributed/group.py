"""A Learner whose updates are shared out among several processes."""

import contextlib
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asyncrl.compute import devices
from asyncrl.data import DEFAULT_MODULE, Batch, concatenate, leaves, take
from asyncrl.errors import ConfigError, PartFailed, Unavailable
from asyncrl.learners.distributed import follower
from asyncrl.learners.distributed.collectives import Ranks
from asyncrl.learners.learner import Learner
from asyncrl.runs.files import PathLike

_REPORT_SECONDS = 2.0
"""The time that the surviving ranks have to report, once the link is lost."""
_SHUTDOWN_SECONDS = 10.0
"""The time that the other ranks have to release their GPUs' communicators."""
_FOLLOW = "import sys, asyncrl; asyncrl.LearnerGroup.follow(sys.argv[1], int(sys.argv[2]))"

Batches = Batch | Mapping[str, Batch]


class Shards(dict[str, Batch]):
    """The batches of rank 0, for an update whose other ranks already hold their own."""

    def __init__(self, own: Batches, names: Sequence[object]) -> None:
        """Each other rank finds its batches by giving its entry of `names` to its `shard_of`."""
        super().__init__({DEFAULT_MODULE: own} if isinstance(own, Batch) else own)
        self.names = names


class _Lost(PartFailed, Unavailable):
    """No code is at fault, so a run can restart."""


class LearnerGroup:
    """It has a Learner's methods. This process is rank 0, and `learner` is its Learner.

        with LearnerGroup(PPO, model, config, count=2) as group:
            metrics = group.update(batch)

    Each rank gets a shard of a batch, and gradients are averaged by the shards' sizes. The other
    ranks are started here. With a `folder`, which they must all see, you start them yourself, as
    `LearnerGroup.follow(folder, rank)`; for other machines also pass `loopback=False`.

    Any other attribute is that of `learner`, to read and to set. Whatever its `state_dict` holds
    is copied to the other ranks, before and after each update. `equalize=False` saves the time
    that this takes, if nothing changes the Learner but shipped code and the group's methods.
    """

    follow = staticmethod(follower.follow)

    def __init__(
        self,
        algorithm: Callable[..., Learner],
        modules: nn.Module | Mapping[str, nn.Module],
        config: Learner.Config | Mapping[str, Any] | None = None,
        device: str = "cpu",
        *,
        count: int = 2,
        timeout: float = 300.0,
        folder: PathLike | None = None,
        loopback: bool = True,
        equalize: bool = True,
    ) -> None:
        if count < 1:
            raise ConfigError(f"count={count} must be at least 1.")
        if ":" in (device := str(device)) and count > 1:
            raise ConfigError(f"device={device} is one GPU, and each rank needs its own. Use cuda.")
        if device != "cpu" and loopback and count > devices.count_of(devices.kind_of(device)):
            raise ConfigError(f"{count} ranks need a GPU each, but torch finds fewer.")
        if folder and (Path(folder) / "spec").exists():
            raise ConfigError(f"Another group has used {folder}. Choose a new folder.")
        self.count, self.progress = count, 0.0
        self._on_gpus, self._busy = devices.kind_of(device) == "cuda", False
        self._folder = Path(folder or tempfile.mkdtemp(prefix="asyncrl-ranks-"))
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._links: list[Any] = []
        self._thread, self._running = ThreadPoolExecutor(1), Future[Any]()
        self._running.set_result(None)
        self._end = weakref.finalize(
            self, _end, self._folder, not folder, self._links, self._processes
        )
        seed = int(torch.randint(2**31, ()))
        spec = follower.GroupSpec(
            algorithm, modules, config, device, count, timeout, loopback, seed, equalize
        )
        with self._together():
            follower.post(self._folder / "device", device)
            follower.post(self._folder / "spec", spec)
            self._processes += [self._spawn(rank) for rank in range(1, count) if not folder]
            self.learner: Any = spec.build(0)
            self._wait_until_ready(timeout)
            self._links.append(link := spec.connect(self._folder, 0))
            self._ranks = self.learner._ranks = Ranks(link, equalize)
            state = self.learner.state_dict()
        self._call("load_state_dict", state)

    def __getattr__(self, name: str) -> Any:
        if "learner" not in vars(self):
            raise AttributeError(name)
        wait([self._running])
        return getattr(self.learner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_ranks" not in vars(self) or name in ("progress", "_running", "_busy"):
            super().__setattr__(name, value)
        elif name in vars(self):
            raise AttributeError(
                f"{name} is the LearnerGroup's own. To set the Learner's, use .learner.{name}."
            )
        else:
            wait([self._running])
            setattr(self.learner, name, value)

    @property
    def modules(self) -> dict[str, Any]:
        """The modules of rank 0. Add, replace and remove them through the group's methods."""
        return self.learner.modules

    @property
    def updates(self) -> int:
        return self.learner.updates

    def update(
        self, batches: Batches, abort: Callable[[], bool] = lambda: False
    ) -> dict[str, float]:
        """Each metric is the mean over the ranks, by the sizes of their shards."""
        self._settle()
        return self._plan_update(batches, abort)()

    def start_update(self, batches: Batches) -> Future[dict[str, float]]:
        """Begin an update and return. The next call of any method waits for it to end."""
        self._settle()
        self._running = self._thread.submit(self._plan_update(batches, lambda: False))
        return self._running

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call any method of the Learner on every rank, and give what each returned."""
        self._settle()
        with self._together():
            self._tell_all(None, None)
            self._ranks.equalize(self.learner)
            self._replies()
        return self._call(method, *args)

    def accelerate(
        self, compile: bool = True, precision: str = "auto", branches: bool = False
    ) -> None:
        self.call("accelerate", compile, precision, branches)

    def compile_status(self) -> tuple[bool, float]:
        return self.learner.compile_status()

    def replays_cuda_graphs(self) -> bool:
        return self.learner.replays_cuda_graphs()

    def abandon_compiling(self) -> bool:
        return self.learner.abandon_compiling()

    def add_module(self, module_id: str, model: nn.Module) -> None:
        self.call("add_module", module_id, model)

    def replace_module(self, module_id: str, model: nn.Module) -> None:
        self.call("replace_module", module_id, model)

    def freeze_module(self, module_id: str, frozen: bool = True) -> None:
        self.call("freeze_module", module_id, frozen)

    def remove_module(self, module_id: str) -> None:
        self.call("remove_module", module_id)

    def get_weights(self) -> dict[str, Any]:
        self._settle()
        return self.learner.get_weights()

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        self.call("set_weights", weights)

    def state_dict(self) -> dict[str, Any]:
        """It is the state of one Learner, so a group of any size can load it."""
        self._settle()
        return self.learner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.call("load_state_dict", state)

    def observe(self, steps: Batches) -> None:
        """The other ranks get the new statistics at the start of the next update."""
        self._settle()
        self.learner.observe(steps)

    def take_priorities(self) -> dict[str, Any]:
        each = self._call("take_priorities")
        return {key: concatenate([x[key] for x in each if key in x]) for x in each for key in x}

    def close(self) -> None:
        self._thread.shutdown()
        try:
            if self._end.alive and self._on_gpus and not self._busy:
                self._shut_down()
        finally:
            self._end()

    def __enter__(self) -> "LearnerGroup":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _settle(self) -> None:
        self._running.result()
        if not self._end.alive:
            raise RuntimeError("This LearnerGroup has been closed, or has failed.")

    def _call(self, method: str, *args: Any) -> list[Any]:
        self._settle()
        if args:
            follower.post(self._folder / "arguments", args)
        function = getattr(self.learner, method)
        try:
            own = function(*args)  # First, so that a refusal changes no rank.
        except ValueError:
            raise
        except BaseException:
            self._end()  # It may have changed this rank alone.
            raise
        with self._together():
            self._tell_all(method, bool(args))
            return [own, *self._replies()]

    def _tell_all(self, method: str | None, payload: Any) -> None:
        for rank in range(1, self.count):
            self._links[0].send(rank, (method, payload))

    def _replies(self) -> list[Any]:
        return [self._links[0].receive(rank) for rank in range(1, self.count)]

    def _shut_down(self) -> None:
        """Every rank shuts NCCL down together, before any is killed."""
        with contextlib.suppress(OSError):  # The folder of a run may have vanished.
            (self._folder / "orderly").touch()
            (self._folder / "closed").touch()
        self._links[0].close(orderly=self._has("closed"))
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while any(x.poll() is None for x in self._processes) and time.monotonic() < deadline:
            time.sleep(follower.POLL)

    def _plan_update(
        self, batches: Batches, abort: Callable[[], bool]
    ) -> Callable[[], dict[str, float]]:
        """A batch that is refused is refused here, and the group goes on."""
        shards: list[Any]
        if is_named := isinstance(batches, Shards):
            shards = [self.learner._by_id(batches), *batches.names]
        else:
            shards = self._shard({k: Batch(x) for k, x in self.learner._by_id(batches).items()})
        return functools.partial(self._update, shards, is_named, self.progress, abort)

    def _update(
        self, shards: list[Any], is_named: bool, progress: float, abort: Callable[[], bool]
    ) -> dict[str, float]:
        self.learner.progress = progress
        with self._together():
            for rank in range(1, self.count):
                self._links[0].send(rank, ("update", (shards[rank], is_named, progress)))
            self._ranks.equalize(self.learner)
            results = [follower.train_on(self.learner, shards[0], abort), *self._replies()]
        found = defaultdict(list)
        for metrics, size in results:
            for name, value in metrics.items():
                prefix = name.partition("/")[0]
                found[name].append((value, size.get(prefix, sum(size.values())) or 1e-30))
        return {name: statistics.fmean(*zip(*x, strict=True)) for name, x in found.items()}

    def _shard(self, whole: dict[str, Batch]) -> list[dict[str, Batch]]:
        """Each rank's batches by module id. It may have none of some."""
        shards: list[dict[str, Batch]] = [{} for _ in range(self.count)]
        for key, batch in whole.items():
            axis = self.learner.shard_axis(batch)
            extents = {path: x.shape[axis : axis + 1] for path, x in leaves(batch, "batch")}
            if len(set(extents.values())) != 1:
                raise ValueError(f"A batch is split on axis {axis}, which differs: {extents}.")
            (extent,) = extents.popitem()[1]
            edges = [-(-extent * rank // self.count) for rank in range(self.count + 1)]
            for rank in range(self.count):
                if edges[rank + 1] > edges[rank]:
                    index = (*[slice(None)] * axis, slice(edges[rank], edges[rank + 1]))
                    shards[rank][key] = Batch(take(batch, index))
        return shards

    def _spawn(self, rank: int) -> subprocess.Popen[bytes]:
        threads = str(max(torch.get_num_threads() // self.count, 1))
        path = os.pathsep.join(os.fspath(entry) or "." for entry in sys.path)
        return subprocess.Popen(
            [sys.executable, "-c", _FOLLOW, str(self._folder), str(rank)],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": threads},
            start_new_session=True,  # Ctrl-C is for this process, whose end is then theirs.
        )

    def _wait_until_ready(self, timeout: float) -> None:
        deadline = time.monotonic() + max(timeout, 60)  # Importing torch is no fault.
        while late := [x for x in range(1, self.count) if not self._has(f"ready-{x}")]:
            failed = any(self._has(f"report-{rank}") for rank in late)
            if failed or any(process.poll() is not None for process in self._processes):
                raise Unavailable
            if time.monotonic() > deadline:
                raise _Lost(f"Learner rank {late[0]} never joined through {self._folder}.")
            time.sleep(follower.POLL)
        (self._folder / "go").touch()

    def _has(self, name: str) -> bool:
        return (self._folder / name).exists()

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """After a failure in here the ranks may differ, so it ends the group."""
        self._busy = True
        try:
            yield
            self._busy = False
        except BaseException as error:
            try:
                if isinstance(error, Unavailable):
                    raise self._blame() from None
                raise
            finally:
                self._end()

    def _blame(self) -> PartFailed:
        for link in self._links:
            link.close()
        others, deadline = range(1, self.count), time.monotonic() + _REPORT_SECONDS
        while True:
            silent = [rank for rank in others if not self._has(f"report-{rank}")]
            for rank in set(others) - set(silent):
                if report := follower.fetch(self._folder / f"report-{rank}"):
                    return PartFailed(f"Learner rank {rank} failed:\n{report}")
            if not silent:
                return _Lost("Learner rank 0 took longer than the time-out, or the link was cut.")
            if time.monotonic() > deadline:
                names = " and ".join(map(str, silent))
                return _Lost(f"Learner rank {names} died, or did not answer within the time-out.")
            time.sleep(follower.POLL)


def _end(folder: Path, ours: bool, links: list[Any], processes: list[Any]) -> None:
    with contextlib.suppress(OSError):
        (folder / "closed").touch()
    for process in processes:
        process.kill()
        process.wait()
    for link in links:
        link.close()
    if ours:
        shutil.rmtree(folder, ignore_errors=True)

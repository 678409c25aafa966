"""Takes the place of actors for an env of tensors: the learner runs the VectorLoop itself."""

import asyncio
import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from asyncrl import seeds
from asyncrl.actors.runner import make_loop
from asyncrl.actors.tensor_agent import TensorAgent
from asyncrl.actors.tensor_stepper import TensorStepper
from asyncrl.compute import devices
from asyncrl.compute.transfers import download
from asyncrl.data import DEFAULT_MODULE, Batch, map_nest
from asyncrl.envs.backends import EnvRequest
from asyncrl.envs.changes import ChangeLog
from asyncrl.envs.wrapper_state import WrapperState
from asyncrl.families.source import Setup
from asyncrl.learners import Learner
from asyncrl.models.inference import Acting, Inference
from asyncrl.models.modes import in_mode
from asyncrl.records import Round
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.services import BlockingHandle, Services
from asyncrl.rpc.tasks import cancel
from asyncrl.rpc.worker import offload
from asyncrl.runs.checkpoints import Checkpoint
from asyncrl.tally import Tally


class TensorCollector:
    """The Loop has an event loop of its own on the learner's thread, which runs only in `take`.

    So the Loop and the updates take turns with one model, and no weights are ever copied.
    """

    def __init__(
        self, setup: Setup, learner: Learner, saved: Checkpoint, changes: ChangeLog
    ) -> None:
        plan, spec = setup.plan, setup.plan.spec
        self._setup, self._changes, self._version = setup, changes, setup.version
        self._model, self._device = learner.modules[DEFAULT_MODULE], learner.device
        seed = seeds.derive(setup.seed, "env")
        self._env, _ = spec.source.make(EnvRequest(0, plan.width, seed))
        self._wrappers = WrapperState(self._env)
        for state in list(saved.get("wrappers", {}).values())[:1]:
            for change in changes.before(self._wrappers, state):
                change.make(self._env)
            self._wrappers.load_state_dict(state, training=not self._model.config.freeze)
        self._catch_up()
        acting = Acting(str(self._device), False, plan.compiling.acting, plan.precision)
        with in_mode(False, self._model):
            self._inference = Inference(self._model, acting)
        self._stepper = TensorStepper(spec, self._env.tensors, seed)
        envs = torch.arange(plan.width, device=self._device)
        self._agent = TensorAgent(spec, self._inference, envs, self._stepper, self._pause)
        services = Services({name: _Awaitable(x) for name, x in spec.services.items()})
        parts = {"env": self._env.env, "agent": self._agent, "_stepper": self._stepper}
        self._loop = make_loop(spec, 0, setup.seed, True, services=services, **parts)
        if 0 in saved.get("loops", {}):
            self._loop.load_state_dict(copy.deepcopy(saved["loops"][0]))
        self._event_loop = asyncio.new_event_loop()
        self._task: asyncio.Task[None] | None = None
        self._full, self._go_on = asyncio.Event(), asyncio.Event()

    async def wait_for_start(self) -> None:
        pass

    async def take(self) -> Round:
        return await offload(self._collect)

    async def advance(self) -> None:
        self._version += 1

    async def close(self) -> None:
        await offload(self._close)

    def snapshot(self) -> Checkpoint:
        loops = {0: self._loop.state_dict()} if has_state(type(self._loop)) else {}
        wrappers = {0: self._wrappers.state_dict()} if self._wrappers else {}
        return {"loops": loops, "wrappers": wrappers}

    def _keep(self, fragment: Batch) -> None:
        """A subclass with replay stores the fragment here."""

    def _catch_up(self) -> None:
        for change in self._changes.due(self._wrappers, self._version):
            change.make(self._env)

    def _collect(self) -> Round:
        plan, fragments = self._setup.plan, []
        seeds.seed_torch(seeds.derive(self._setup.seed, "acting", self._version), self._device)
        placed = devices.using(self._device, plan.precision)
        with placed, torch.no_grad(), in_mode(False, self._model):
            self._catch_up()
            for _ in range(plan.fragments_per_batch):
                self._event_loop.run_until_complete(self._fill_fragment())
                fragments.append(fragment := self._agent.take_fragment())
                fragment.version = torch.full_like(fragment.env, self._version)
                self._keep(fragment)
            batch = Batch(map_nest(lambda *x: torch.cat(x, 1) if x[1:] else x[0], *fragments))
        count = int(download(batch.valid.sum())) if "valid" in batch else batch.reward.numel()
        (metrics := Tally()).merge(self._stepper.tally.take(), "loop/")
        compiling = self._inference.compile_seconds
        seconds = {"env": self._stepper.seconds, "compiling": compiling}
        seconds["inference"] = self._agent.seconds - compiling
        episodes, versions = self._stepper.take_episodes(), np.array([self._version])
        return Round(
            {DEFAULT_MODULE: batch}, count, episodes, metrics.take(), versions, {"learner": seconds}
        )

    async def _fill_fragment(self) -> None:
        self._task = self._task or asyncio.create_task(self._loop.run())
        self._full.clear()
        self._go_on.set()
        full = asyncio.create_task(self._full.wait())
        await asyncio.wait([self._task, full], return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            await cancel(full)
            self._task.result()
            raise RuntimeError(f"{type(self._loop).__name__}.run returned. It must go on.")

    async def _pause(self) -> None:
        self._full.set()
        self._go_on.clear()
        await self._go_on.wait()

    def _close(self) -> None:
        if self._task:
            self._event_loop.run_until_complete(cancel(self._task))
        self._event_loop.close()
        self._env.close()


class _Awaitable(BlockingHandle):
    """A service for the Loop, whose event loop is not the one that carries the learner's calls."""

    def __getattr__(self, method: str) -> Callable[..., Any]:
        blocking = super().__getattr__(method)

        async def call(*args: object, **kwargs: object) -> object:
            return blocking(*args, **kwargs)

        return call

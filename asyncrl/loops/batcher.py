"""Merges the `act` calls of many Loops into one forward pass or one message."""

import asyncio
import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from asyncrl.data import Nest, Step, assign, leaves, take
from asyncrl.loops.stopwatch import Stopwatch
from asyncrl.models.inference import Inference
from asyncrl.spaces import Spaces, blank, unstack

Request = tuple[int, int, asyncio.Future[Any]]
"""A lane, its step within its fragment, and where its action goes."""


class Batcher:
    """A batch goes at the end of the event loop's pass. A subclass says where."""

    def __init__(self, spaces: Spaces, lanes: int, stopwatch: Stopwatch) -> None:
        self.record: Callable[..., None] = lambda times, lanes, inputs, outputs: None
        """Told of each forward pass."""
        self._spaces, self._stopwatch = spaces, stopwatch
        self._obs = blank(spaces.observation, lanes)
        self._shape = self._obs.shape[1:] if isinstance(self._obs, np.ndarray) else None
        self._loop = asyncio.get_running_loop()
        self._requests: list[Request] = []
        self._full = 0

    def show(self, lane: int, step: Step) -> None:
        """Copy in what a lane's next request is about."""
        if step.terminated or step.truncated:
            raise ValueError("agent.act got a step that is done. Call self.reset() first.")
        obs = step.obs
        if type(obs) is np.ndarray and obs.shape == self._shape:
            self._obs[lane] = obs
            return
        found = {path: np.shape(leaf) for path, leaf in leaves(obs, "obs")}
        wanted = {path: leaf.shape[1:] for path, leaf in leaves(self._obs, "obs")}
        if found != wanted:
            raise ValueError(
                f"agent.act got an observation of shape {found}, but the env's has {wanted}. "
                "To change the shape, wrap the env and declare its new observation_space."
            )
        assign(self._obs, lane, obs)

    def request(self, lane: int, t: int) -> asyncio.Future[Any]:
        """The env action for what `lane` last showed."""
        action = self._loop.create_future()
        requests = self._requests
        requests.append((lane, t, action))
        if len(requests) == self._full:
            self._flush()
        elif len(requests) == 1:
            self._loop.call_soon(self._flush_if_current, requests)
        return action

    async def wait_for(self, version: int) -> None:
        """Return once every later action will come from `version` or a newer one."""
        raise NotImplementedError

    def _submit(self, requests: list[Request], index: Any, inputs: dict[str, Nest]) -> None:
        """Get the outputs for `inputs`, and pass all four to `_deliver`."""
        raise NotImplementedError

    def _flush_if_current(self, requests: list[Request]) -> None:
        if requests is self._requests:
            self._flush()

    def _flush(self) -> None:
        requests = [request for request in self._requests if not request[2].cancelled()]
        self._requests = []
        if requests:
            lanes, times, _ = zip(*requests, strict=True)
            index = np.array(times), np.array(lanes)
            try:
                self._submit(requests, index, {"obs": take(self._obs, index[1])})
            except Exception as error:
                _fail(requests, error)

    def _deliver(
        self, requests: list[Request], index: Any, inputs: dict[str, Nest], outputs: Any
    ) -> None:
        actions = outputs.pop("env_action")
        for _, array in leaves(actions):
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise ValueError("The model gave a NaN action. Check what the Loop gave agent.act.")
        self.record(*index, inputs, outputs)
        rows = unstack(self._spaces.action, actions)
        for (_, _, future), action in zip(requests, rows, strict=True):
            if not future.cancelled():
                future.set_result(action)


class LocalBatcher(Batcher):
    """Runs the model in this process."""

    def __init__(self, inference: Inference, *args: Any) -> None:
        super().__init__(*args)
        self._inference = inference

    async def wait_for(self, version: int) -> None:
        await self._inference.wait_for(version)

    def _submit(self, requests: list[Request], index: Any, inputs: dict[str, Nest]) -> None:
        began = perf_counter()
        self._deliver(requests, index, inputs, self._inference(inputs))
        self._stopwatch.seconds["inference"] += perf_counter() - began


class ServerBatcher(Batcher):
    """Sends a group as soon as it is full, so that the next one steps while it is away."""

    def __init__(self, server: Any, group_size: int, *args: Any) -> None:
        super().__init__(*args)
        self._server, self._full = server, group_size
        self._version = -1

    async def wait_for(self, version: int) -> None:
        if self._version < version:
            await self._server.wait_for(version)
            self._version = version

    def _submit(self, requests: list[Request], index: Any, inputs: dict[str, Nest]) -> None:
        began = perf_counter()
        # A Loop has one request at a time, which bounds these calls.
        reply = self._server.act.start(inputs)
        reply.add_done_callback(functools.partial(self._on_reply, requests, index, inputs, began))
        self._stopwatch.seconds["rpc"] += perf_counter() - began
        self._stopwatch.wait("inference", len(requests))

    def _on_reply(
        self,
        requests: list[Request],
        index: Any,
        inputs: dict[str, Nest],
        sent: float,
        reply: asyncio.Future[Any],
    ) -> None:
        seconds = self._stopwatch.seconds
        before, began = seconds["inference"], perf_counter()
        self._stopwatch.wait("inference", -len(requests))
        try:
            outputs, served = reply.result()
            self._deliver(requests, index, inputs, outputs)
        except Exception as error:
            _fail(requests, error)
            return
        # Of the time spent idle, the share that the request was not in the server is RPC's.
        in_transit = (seconds["inference"] - before) * max(0.0, 1 - served / (began - sent))
        seconds["inference"] -= in_transit
        seconds["rpc"] += in_transit + perf_counter() - began


def _fail(requests: list[Request], error: Exception) -> None:
    for _, _, future in requests:
        if not future.done():
            future.set_exception(error)

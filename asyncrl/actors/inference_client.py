"""Merges the `act` calls of many Loops into one forward pass or one message."""

import asyncio
import functools
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray  # Read at every step, and numpy's attributes are slow to look up.

from asyncrl.actors.rollout_buffer import Lanes
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.data import Nest, Step, assign, leaves, length, take
from asyncrl.envs import masks
from asyncrl.envs.contract import Breach, check_castable
from asyncrl.errors import EnvError, Unavailable
from asyncrl.models.inference import Inference
from asyncrl.models.repeatable import Stamp
from asyncrl.rpc import Handle
from asyncrl.rpc.tasks import persistently
from asyncrl.spaces import blank, in_use, unstack


class _Pass(NamedTuple):
    """A forward pass. A VectorLoop's has one time, a slice of lanes, and one future for all."""

    times: Any
    lanes: Any
    futures: tuple[asyncio.Future[Any], ...]
    inputs: dict[str, Nest]
    place: tuple[Any, ...]
    """In a repeatable run, its stamp and the numbers of its lanes."""


class PendingActions:
    """The lanes that ask in one pass of the event loop. Await it, then take yours or ask again."""

    __await__: Any = (None,).__iter__  # What `asyncio.sleep(0)` does, with no frame.

    def __init__(self) -> None:
        self.times: dict[int, int] = {}
        self.actions: dict[int, Any] = {}
        self.error: Exception | None = None


class InferenceClient:
    """A batch goes at the end of the event loop's pass. A subclass says where."""

    compile_seconds = 0.0
    """That its model has spent on compiling."""

    def __init__(
        self,
        spec: ActorSpec,
        policy: str,
        numbers: range,
        stopwatch: Stopwatch,
        place: Callable[[Any], str],
    ) -> None:
        """`numbers` are those of its lanes in the run. `place` names a Loop's env, for errors."""
        self.record: Callable[..., None] = lambda times, lanes, inputs, outputs: None
        """Told of each forward pass."""
        self.stamps: dict[int, Stamp] = {}
        """Of each lane's latest request, in a repeatable run. A pass serves only one stamp."""
        self._numbers = np.array(numbers)
        model_spec, self._seats = spec.models[policy], spec.seats(policy)
        self._spaces, self._place, self._stopwatch = model_spec.spaces, place, stopwatch
        self._obs = blank(self._spaces.observation, len(numbers))
        self._inputs = {"obs": self._obs}
        if model_spec.state_size:
            self._inputs["state"] = np.zeros((len(numbers), model_spec.state_size), np.float32)
        if model_spec.algo:
            self._inputs |= {"env": np.array(numbers), "episode_step": np.zeros(len(numbers), int)}
        own = (key for key in ("state", "episode_step") if key in self._inputs)
        self._after = {key: self._inputs[key].copy() for key in own}
        """What those inputs become if a lane's latest request is committed."""
        self._per_episode = [(self._inputs[key], x) for key, x in self._after.items()]
        self.remembers = bool(self._per_episode)
        self._shape = self._obs.shape[1:] if isinstance(self._obs, np.ndarray) else None
        self._of_floats = all(x.dtype.kind == "f" for _, x in leaves(self._obs))
        # None until the first step shows whether the env has masks.
        self._masked: bool | None = None if spec.source.config.action_mask else False
        self._seeks_mask = spec.source.config.action_mask
        self._loop = asyncio.get_running_loop()
        self._requests: list[tuple[int, int, asyncio.Future[Any]]] = []
        self._full = 0

    def show(self, lane: int, step: Step) -> None:
        """Copy in what a lane's next request is about."""
        if type(step) is not Step:
            _check_step(step)
        obs, _, terminated, truncated, info = step
        if terminated or truncated:
            raise ValueError("agent.act got a step that is done. Call self.reset() first.")
        usual = type(obs) is ndarray and obs.shape == self._shape
        if usual and (self._of_floats or obs.dtype == self._obs.dtype):
            self._obs[lane] = obs
        else:
            self._show_checked(lane, obs)
        if self._masked is not False or (info and masks.KEY in info):
            self._show_mask(lane, step, None)

    def show_rows(self, lanes: slice, step: Step) -> None:
        _check_step(step)
        self._show_checked(lanes, step.obs)
        self._show_mask(lanes, step, ~np.asarray(step.done))

    def forget(self, lanes: Lanes) -> None:
        """Clear the recurrent state and the step count of envs that start an episode."""
        for now, after in self._per_episode:
            now[lanes] = after[lanes] = 0

    def commit(self, lanes: Lanes) -> None:
        """Move both on by the latest request. One that only looks ahead leaves them alone."""
        for now, after in self._per_episode:
            now[lanes] = after[lanes]

    def request(self, lane: int, t: int) -> asyncio.Future[Any]:
        """The env action for what `lane` last showed, which is step `t` of its fragment."""
        action = self._loop.create_future()
        requests = self._requests
        requests.append((t, lane, action))
        if len(requests) == self._full:
            self._flush()
        elif len(requests) == 1:
            self._loop.call_soon(self._flush_if_current, requests)
        return action

    def join(self, lane: int, t: int) -> PendingActions | None:
        """A cheaper `request`, where that is possible."""
        return None

    def request_rows(self, lanes: slice, t: int) -> asyncio.Future[Any]:
        """At once and alone: merged groups would step together, and overlap nothing."""
        actions = self._loop.create_future()
        self._start(t, lanes, (actions,))
        return actions

    async def wait_for(self, version: int) -> None:
        """Return once every later action will come from `version` or a newer one."""
        raise NotImplementedError

    def _submit(self, forward: _Pass) -> None:
        """Get the outputs, and give them to `_deliver`."""
        raise NotImplementedError

    def _show_checked(self, lanes: Lanes, obs: Nest) -> None:
        obs = in_use(self._spaces.observation, obs)
        found = {path: np.shape(leaf) for path, leaf in leaves(obs, "obs")}
        wanted = {path: leaf[lanes].shape for path, leaf in leaves(self._obs, "obs")}
        if found != wanted:
            raise ValueError(
                f"agent.act got an observation of shape {found}, but the env's has {wanted}. "
                "To change the shape, wrap the env and declare its new observation_space."
            )
        if not self._of_floats:
            check_castable(self._obs, obs, "agent.act")
        assign(self._obs, lanes, obs)

    def _show_mask(self, lanes: Lanes, step: Step, rows: np.ndarray | None) -> None:
        if not self._seeks_mask or (rows is not None and not rows.any() and self._masked):
            return
        mask = masks.find(step.obs, step.info)
        if self._masked is None:
            self._masked = mask is not None
        try:
            if self._masked != (mask is not None):
                raise Breach(f"{masks.KEY} must come with every reset and step, or with none")
            if mask is not None:
                legal = masks.read(mask, self._spaces, rows)
                if masks.KEY not in self._inputs:
                    self._inputs[masks.KEY] = np.ones((length(self._obs), legal.shape[-1]), bool)
                self._inputs[masks.KEY][lanes] = legal
        except Breach as breach:
            own = lanes if isinstance(lanes, slice) else lanes // self._seats
            raise EnvError(f"{self._place(own)}: {breach}.") from None

    def _flush_if_current(self, requests: list[Any]) -> None:
        if requests is self._requests:
            self._flush()

    def _flush(self) -> None:
        requests = [request for request in self._requests if not request[2].cancelled()]
        self._requests = []
        if requests and self.stamps:
            first = min(self.stamps[lane] for _, lane, _ in requests)
            self._requests = [x for x in requests if self.stamps[x[1]] != first]
            requests = [x for x in requests if self.stamps[x[1]] == first]
        if requests:
            times, lanes, futures = zip(*requests, strict=True)
            self._start(np.array(times), np.array(lanes), futures)
        if self._requests:  # Those that are behind get the time to catch up.
            self._loop.call_soon(self._loop.call_soon, self._flush_if_current, self._requests)

    def _pass(self, times: Lanes, lanes: Lanes, futures: tuple[asyncio.Future[Any], ...]) -> _Pass:
        first = lanes.start if isinstance(lanes, slice) else lanes[0]
        place = (self.stamps[first], self._numbers[lanes]) if self.stamps else ()
        return _Pass(times, lanes, futures, take(self._inputs, lanes), place)

    def _start(self, times: Lanes, lanes: Lanes, futures: tuple[asyncio.Future[Any], ...]) -> None:
        forward = self._pass(times, lanes, futures)
        try:
            self._submit(forward)
        except Exception as error:
            _fail(forward, error)

    def _take_in(self, forward: _Pass, outputs: dict[str, Nest]) -> Nest:
        """Record the outputs, and give the env actions."""
        times, lanes, _, inputs, _ = forward
        actions, state = outputs.pop("env_action"), outputs.get("next_state")
        for _, array in leaves(actions):
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise ValueError("The model gave a NaN action. Check what the Loop gave agent.act.")
        self.record(times, lanes, inputs, outputs)
        if state is not None:
            self._after["state"][lanes] = state
        if "episode_step" in inputs:
            self._after["episode_step"][lanes] = inputs["episode_step"] + 1
        return actions

    def _deliver(self, forward: _Pass, outputs: dict[str, Nest]) -> None:
        actions, whole = self._take_in(forward, outputs), isinstance(forward.lanes, slice)
        rows = [actions] if whole else unstack(self._spaces.action, actions)
        for future, action in zip(forward.futures, rows, strict=True):
            if not future.cancelled():
                future.set_result(action)


class LocalInference(InferenceClient):
    """Runs the model in this process."""

    def __init__(self, inference: Inference, *args: Any) -> None:
        super().__init__(*args)
        self._inference, self._pending = inference, PendingActions()

    def join(self, lane: int, t: int) -> PendingActions | None:
        if self.remembers:  # A cancelled `act` must not be committed, which takes a future.
            return None
        pending = self._pending
        if not pending.times:
            self._loop.call_soon(self._answer)  # It is then ahead of every Loop that joins.
        pending.times[lane] = t
        return pending

    async def wait_for(self, version: int) -> None:
        await self._inference.wait_for(version)

    def _submit(self, forward: _Pass) -> None:
        began = perf_counter()
        self._deliver(forward, self._infer(forward))
        self._stopwatch.seconds["inference"] += perf_counter() - began

    def _infer(self, forward: _Pass) -> dict[str, Nest]:
        outputs = self._inference.act(forward.inputs, *forward.place)
        self.compile_seconds = self._inference.compile_seconds
        return outputs

    def _answer(self) -> None:
        pending, self._pending, began = self._pending, PendingActions(), perf_counter()
        served, stamps = pending.times, self.stamps
        if stamps and len(found := set(map(stamps.__getitem__, served))) > 1:
            first = min(found)  # Those that are ahead wait, so that later passes are shared.
            served = {lane: t for lane, t in served.items() if stamps[lane] == first}
        lanes, times = (np.fromiter(x, np.intp) for x in (served, served.values()))
        forward = self._pass(times, lanes, ())
        try:
            actions = self._take_in(forward, self._infer(forward))
            pending.actions = dict(zip(served, unstack(self._spaces.action, actions), strict=True))
        except Exception as error:
            pending.error = error
        self._stopwatch.seconds["inference"] += perf_counter() - began


class ServerInference(InferenceClient):
    """Sends a group as soon as it is full, so that the next one steps while it is away."""

    def __init__(self, server: Handle, group_size: int, *args: Any) -> None:
        super().__init__(*args)
        self._server, self._full = server, group_size
        self._version = -1

    async def wait_for(self, version: int) -> None:
        if self._version < version:
            await persistently(self._server.wait_for, version)
            self._version = version

    def _submit(self, forward: _Pass) -> None:
        began = perf_counter()
        # A Loop has one request at a time, which bounds these calls.
        reply = self._server.act.start(forward.inputs, *forward.place)
        reply.add_done_callback(functools.partial(self._on_reply, forward, began))
        self._stopwatch.seconds["rpc"] += perf_counter() - began
        self._stopwatch.wait("inference", self._loops_in(forward))

    def _loops_in(self, forward: _Pass) -> int:
        several = self._seats > 1
        return len(set(forward.lanes // self._seats)) if several else len(forward.futures)

    def _on_reply(self, forward: _Pass, sent: float, reply: asyncio.Future[Any]) -> None:
        seconds = self._stopwatch.seconds
        before, began = seconds["inference"], perf_counter()
        self._stopwatch.wait("inference", -self._loops_in(forward))
        try:
            if isinstance(reply.exception(), Unavailable):
                return self._submit(forward)  # To the server that replaces it.
            outputs, served, self.compile_seconds = reply.result()
            self._deliver(forward, outputs)
        except Exception as error:
            _fail(forward, error)
            return
        # Of the time spent idle, the share that the request was not in the server is RPC's.
        in_transit = (seconds["inference"] - before) * max(0.0, 1 - served / (began - sent))
        seconds["inference"] -= in_transit
        seconds["rpc"] += in_transit + perf_counter() - began


def _check_step(step: Any) -> None:
    if not isinstance(step, Step):
        raise TypeError(
            f"agent.act takes the whole Step, but got a {type(step).__name__!r} object."
        )


def _fail(forward: _Pass, error: Exception) -> None:
    for future in forward.futures:
        if not future.done():
            future.set_exception(error)

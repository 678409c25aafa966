"""Merges the `act` calls of many Loops into one forward pass, or into one message to a server.

Each env of the process has a *slot*, which is its index in the arrays of inputs. With several
agents in an env, each agent has a slot. A Loop copies its step into its slot, and asks for an
action. All the slots that ask in one pass of the event loop are then served together.
"""

import asyncio
import functools
import mmap
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray  # Read at every step, and numpy's attributes are slow to look up.

from asyncrl.actors.model_server import ActRequest, Reply
from asyncrl.actors.publication import Publication
from asyncrl.actors.questions import QuestionQueue
from asyncrl.actors.rollout_buffer import Index
from asyncrl.actors.shared_rows import make_shared, naming_rows
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.data import Nest, Step, assign, leaves, length, map_nest, take
from asyncrl.envs import masks
from asyncrl.envs.contract import Breach, check_castable
from asyncrl.errors import EnvError, RemoteError, Unavailable
from asyncrl.models.inference import Inference, Moment, Questions
from asyncrl.rpc import Handle
from asyncrl.rpc.shared import CAN_SHARE
from asyncrl.rpc.tasks import persistently
from asyncrl.spaces import blank, in_use, unstack

Futures = tuple[asyncio.Future[Nest], ...]


class _Pass(NamedTuple):
    """A forward pass. A VectorLoop's has one time, a slice of slots, and one future for all."""

    times: Index
    """Each slot's place in its fragment."""
    slots: Index
    futures: Futures
    request: ActRequest


class PendingActions:
    """The slots that ask in one pass. A Loop awaits it, and takes its action or asks again."""

    __await__: Any = (None,).__iter__  # What `asyncio.sleep(0)` does, with no frame.

    def __init__(self) -> None:
        self.times: dict[int, int] = {}
        self.actions: dict[int, Nest] = {}
        self.error: Exception | None = None


class InferenceClient:
    """Serves one policy. A subclass says where the model runs."""

    compile_seconds = 0.0
    """The time that the model has spent on compiling."""

    def __init__(
        self,
        spec: ActorSpec,
        policy: str,
        numbers: range,
        stopwatch: Stopwatch,
        place: Callable[[Index], str],
    ) -> None:
        """`numbers` are the slots' numbers in the run. `place` names a slot's env, for errors."""
        self.record: Callable[..., None] = lambda times, slots, inputs, outputs: None
        """A `FragmentSender` replaces this, to keep each forward pass in its `RolloutBuffer`."""
        self.moments: dict[int, Moment] = {}
        """In a repeatable run, the moment of each slot's request. A pass serves only one moment."""
        self._numbers = np.array(numbers)
        model_spec, self._seats = spec.models[policy], spec.seats(policy)
        self.questions = QuestionQueue(model_spec, self._send_questions)
        self._policy = policy
        self._spaces, self._place, self._stopwatch = model_spec.spaces, place, stopwatch
        self._obs = blank(self._spaces.observation, len(numbers))
        self._inputs = {"obs": self._obs}
        if model_spec.state_size:
            self._inputs["state"] = np.zeros((len(numbers), model_spec.state_size), np.float32)
        if model_spec.algo:
            self._inputs |= {"env": np.array(numbers), "episode_step": np.zeros(len(numbers), int)}
        own = (key for key in ("state", "episode_step") if key in self._inputs)
        self._after = {key: self._inputs[key].copy() for key in own}
        """What those inputs become if a slot's latest request is committed."""
        self._per_episode = [(self._inputs[key], x) for key, x in self._after.items()]
        self.remembers = bool(self._per_episode)
        self._shape = self._obs.shape[1:] if isinstance(self._obs, np.ndarray) else None
        self._of_floats = all(x.dtype.kind == "f" for _, x in leaves(self._obs))
        # None until the first step shows whether the env has masks.
        self._masked: bool | None = None if spec.source.config.action_mask else False
        self._seeks_mask = spec.source.config.action_mask
        self._loop = asyncio.get_running_loop()
        self._requests: list[tuple[int, int, asyncio.Future[Nest]]] = []
        self._full = 0

    def set_inputs(self, slot: int, step: Step) -> None:
        """Copy in what a slot's next request is about."""
        if type(step) is not Step:
            _check_step(step)
        obs, _, terminated, truncated, info = step
        if terminated or truncated:
            raise ValueError("agent.act got a step that is done. Call self.reset() first.")
        usual = type(obs) is ndarray and obs.shape == self._shape
        if usual and (self._of_floats or obs.dtype == self._obs.dtype):
            self._obs[slot] = obs
        else:
            self._set_checked(slot, obs)
        if self._masked is not False or (info and masks.KEY in info):
            self._set_mask(slot, step, None)

    def set_rows(self, slots: slice, step: Step) -> None:
        _check_step(step)
        self._set_checked(slots, step.obs)
        self._set_mask(slots, step, ~np.asarray(step.done))

    def forget(self, slots: Index) -> None:
        """Clear the recurrent state and the step count of envs that start an episode."""
        for now, after in self._per_episode:
            now[slots] = after[slots] = 0

    def commit(self, slots: Index) -> None:
        """Move the state and the count on by the latest request, which was no mere look ahead."""
        for now, after in self._per_episode:
            now[slots] = after[slots]

    def state(self, slots: Index, played: bool) -> np.ndarray:
        """The recurrent state for the next request, if the latest was or was not `played`."""
        return (self._after if played else self._inputs)["state"][slots]

    def skip_pass(self, slots: Index, t: int, outputs: dict[str, Nest]) -> None:
        """Record the slots' latest inputs, with these outputs in place of the model's."""
        rows = np.atleast_1d(np.arange(len(self._numbers))[slots])
        self._record(t, rows, take(self._inputs, rows), outputs)

    def request(self, slot: int, t: int) -> asyncio.Future[Nest]:
        """The env action for the slot's latest inputs, which are step `t` of its fragment."""
        action = self._loop.create_future()
        requests = self._requests
        requests.append((t, slot, action))
        if len(requests) == self._full:
            self._flush()
        elif len(requests) == 1:
            self._loop.call_soon(self._flush_if_current, requests)
        return action

    def join_next_pass(self, slot: int, t: int) -> PendingActions | None:
        """The usual local path. With a server or per-episode state it is None: use `request`."""
        return None

    def request_rows(self, slots: slice, t: int) -> asyncio.Future[Nest]:
        """A VectorLoop's request goes alone. Merged groups would step together, with no overlap."""
        actions = self._loop.create_future()
        self._start(t, slots, (actions,))
        return actions

    async def receive(self, news: Publication) -> None:
        """Return once the model has the weights of that publication."""
        raise NotImplementedError

    def _send_questions(self, questions: Questions) -> asyncio.Future[Nest]:
        raise NotImplementedError

    def _submit(self, forward: _Pass) -> None:
        """Get the outputs, and give them to `_deliver`."""
        raise NotImplementedError

    def _set_checked(self, slots: Index, obs: Nest) -> None:
        obs = in_use(self._spaces.observation, obs)
        found = {path: np.shape(leaf) for path, leaf in leaves(obs, "obs")}
        wanted = {path: leaf[slots].shape for path, leaf in leaves(self._obs, "obs")}
        if found != wanted:
            raise ValueError(
                f"agent.act got an observation of shape {found}, but the env's has {wanted}. "
                "To change the shape, wrap the env and declare its new observation_space."
            )
        if not self._of_floats:
            check_castable(self._obs, obs, "agent.act")
        assign(self._obs, slots, obs)

    def _set_mask(self, slots: Index, step: Step, rows: np.ndarray | None) -> None:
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
                self._inputs[masks.KEY][slots] = legal
        except Breach as breach:
            own = slots if isinstance(slots, slice) else slots // self._seats
            raise EnvError(f"{self._place(own)}: {breach}.") from None

    def _flush_if_current(self, requests: object) -> None:
        if requests is self._requests:
            self._flush()

    def _flush(self) -> None:
        requests = [request for request in self._requests if not request[2].cancelled()]
        self._requests = []
        if self.moments and len(found := {self.moments[slot] for _, slot, _ in requests}) > 1:
            first = min(found)
            self._requests = [x for x in requests if self.moments[x[1]] != first]
            requests = [x for x in requests if self.moments[x[1]] == first]
        if requests:
            times, slots, futures = zip(*requests, strict=True)
            self._start(np.array(times), np.array(slots), futures)
        if self._requests:  # Those that are behind get the time to catch up.
            self._loop.call_soon(self._loop.call_soon, self._flush_if_current, self._requests)

    def _pass(self, times: Index, slots: Index, futures: Futures) -> _Pass:
        first = slots.start if isinstance(slots, slice) else slots[0]
        moment = self.moments[first] if self.moments else None
        request = ActRequest(take(self._inputs, slots), moment, self._numbers[slots])
        return _Pass(times, slots, futures, request)

    def _start(self, times: Index, slots: Index, futures: Futures) -> None:
        forward = self._pass(times, slots, futures)
        try:
            self._submit(forward)
        except Exception as error:
            _fail(forward, error)

    def _take_in(self, forward: _Pass, outputs: dict[str, Nest]) -> Nest:
        """Record the outputs, and give the env actions."""
        actions = outputs.pop("env_action")
        for _, array in leaves(actions):
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise ValueError("The model gave a NaN action. Check what the Loop gave agent.act.")
        self._record(forward.times, forward.slots, forward.request.inputs, outputs)
        return actions

    def _record(self, times: Index, slots: Index, inputs: Nest, outputs: dict[str, Nest]) -> None:
        if "next_state" in outputs:
            self._after["state"][slots] = outputs["next_state"]
        if "episode_step" in inputs:
            self._after["episode_step"][slots] = inputs["episode_step"] + 1
        self.record(times, slots, inputs, outputs)

    def _deliver(self, forward: _Pass, outputs: dict[str, Nest]) -> None:
        actions, whole = self._take_in(forward, outputs), isinstance(forward.slots, slice)
        rows = [actions] if whole else unstack(self._spaces.action, actions)
        for future, action in zip(forward.futures, rows, strict=True):
            if not future.cancelled():
                future.set_result(action)


class LocalInference(InferenceClient):
    """Runs the model in this process."""

    def __init__(self, inference: Inference, *args: Any) -> None:
        super().__init__(*args)
        self._inference, self._pending = inference, PendingActions()

    def join_next_pass(self, slot: int, t: int) -> PendingActions | None:
        if self.remembers:  # A cancelled `act` must not be committed, which takes a future.
            return None
        pending = self._pending
        if not pending.times:
            self._loop.call_soon(self._answer)  # It is then ahead of every Loop that joins.
        pending.times[slot] = t
        return pending

    async def receive(self, news: Publication) -> None:
        self._inference.receive(news.version, news.weights[self._policy], news.oldest)

    def _send_questions(self, questions: Questions) -> asyncio.Future[Nest]:
        outputs, began = self._loop.create_future(), perf_counter()
        try:
            outputs.set_result(self._inference.answer(questions))
        except Exception as error:
            outputs.set_exception(error)
        self._stopwatch.seconds["inference"] += perf_counter() - began
        return outputs

    def _submit(self, forward: _Pass) -> None:
        began = perf_counter()
        self._deliver(forward, self._infer(forward))
        self._stopwatch.seconds["inference"] += perf_counter() - began

    def _infer(self, forward: _Pass) -> dict[str, Nest]:
        request = forward.request
        outputs = self._inference.act(request.inputs, request.moment, request.numbers)
        self.compile_seconds = self._inference.compile_seconds
        return outputs

    def _answer(self) -> None:
        pending, self._pending, began = self._pending, PendingActions(), perf_counter()
        served, moments = pending.times, self.moments
        if moments and len(found := set(map(moments.__getitem__, served))) > 1:
            first = min(found)  # Those that are ahead wait, so that later passes are shared.
            served = {slot: t for slot, t in served.items() if moments[slot] == first}
        slots, times = (np.fromiter(x, np.intp) for x in (served, served.values()))
        forward = self._pass(times, slots, ())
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
        self._shared: Nest = None

    async def share_observations(self) -> None:
        """Keep large observations where the server, which is on this machine, can read them."""
        shared = make_shared(self._obs) if CAN_SHARE else None
        arrays = [x for _, x in leaves(shared) if x]
        if arrays and await persistently(self._server.can_read, arrays):
            self._shared = shared
            self._obs = self._inputs["obs"] = map_nest(
                lambda own, x: own.over(own.file.map(mmap.ACCESS_WRITE)) if own else x,
                shared,
                self._obs,
            )

    async def receive(self, news: Publication) -> None:
        await persistently(self._server.wait_for, news.version)

    def _send_questions(self, questions: Questions) -> asyncio.Future[Nest]:
        async def ask() -> Nest:
            loops = len(set(questions.envs.tolist()))
            self._stopwatch.wait("inference", loops)
            try:
                return self._outputs_of(await persistently(self._server.answer, questions))
            finally:
                self._stopwatch.wait("inference", -loops)

        return asyncio.ensure_future(ask())

    def _submit(self, forward: _Pass) -> None:
        began, request = perf_counter(), forward.request
        if self._shared:
            rows = np.arange(len(self._numbers))[forward.slots]
            obs = naming_rows(self._shared, request.inputs["obs"], rows)
            request = ActRequest(request.inputs | {"obs": obs}, request.moment, request.numbers)
        # A Loop has one request at a time, which bounds these calls.
        reply = self._server.act.start(request)
        reply.add_done_callback(functools.partial(self._on_reply, forward, began))
        self._stopwatch.seconds["rpc"] += perf_counter() - began
        self._stopwatch.wait("inference", self._loops_in(forward))

    def _outputs_of(self, reply: Reply) -> Nest:
        if reply.error:
            raise RemoteError(f"The model raised in {self._server.act.part}:\n{reply.error}")
        return reply.outputs

    def _loops_in(self, forward: _Pass) -> int:
        several = self._seats > 1
        return len(set(forward.slots // self._seats)) if several else len(forward.futures)

    def _on_reply(self, forward: _Pass, sent: float, reply: asyncio.Future[Reply]) -> None:
        seconds = self._stopwatch.seconds
        before, began = seconds["inference"], perf_counter()
        self._stopwatch.wait("inference", -self._loops_in(forward))
        try:
            if isinstance(reply.exception(), Unavailable):
                return self._submit(forward)  # To the server that replaces it.
            served, self.compile_seconds = reply.result().seconds, reply.result().compile_seconds
            self._deliver(forward, self._outputs_of(reply.result()))
        except Exception as error:
            _fail(forward, error)
            return
        # Of the time spent idle, the share that the request was not in the server is RPC's.
        in_transit = (seconds["inference"] - before) * max(0.0, 1 - served / (began - sent))
        seconds["inference"] -= in_transit
        seconds["rpc"] += in_transit + perf_counter() - began


def _check_step(step: object) -> None:
    if not isinstance(step, Step):
        raise TypeError(
            f"agent.act takes the whole Step, but got a {type(step).__name__!r} object."
        )


def _fail(forward: _Pass, error: Exception) -> None:
    for future in forward.futures:
        if not future.done():
            future.set_exception(error)

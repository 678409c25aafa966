"""Merges the `agent.query` calls that the Loops of one process make in a pass of its event loop."""

import asyncio
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from torch import nn

from asyncrl.data import Nest, concatenate, leaves, map_nest, take
from asyncrl.errors import suggest
from asyncrl.models.inference import Questions
from asyncrl.models.model import Model, ModelSpec
from asyncrl.models.off_policy import OffPolicyModel
from asyncrl.spaces import as_nest, in_use


class _Question(NamedTuple):
    version: int
    form: Hashable
    """Only questions with the same method, keys, dtypes and shapes can be stacked."""
    method: str
    inputs: dict[str, Nest]
    """Each array has a leading axis, with a row for each of `envs`."""
    envs: int | range
    asked_before: int
    answer: asyncio.Future[Nest]


class QuestionQueue:
    """`send` runs the model on some questions, here or on a server, and gives a future of that."""

    def __init__(self, model: ModelSpec, send: Callable[[Questions], asyncio.Future[Nest]]) -> None:
        self._model, self._send = model, send
        spaces = leaves(as_nest(model.spaces.observation))
        self._obs_has_float64 = any(space.dtype == np.float64 for _, space in spaces)
        self._waiting: list[_Question] = []
        self._loop = asyncio.get_running_loop()

    def ask(
        self, method: str, inputs: Mapping[str, Nest], envs: int | range, version: int, count: int
    ) -> asyncio.Future[Nest]:
        """`inputs` is one row from an env, or has a row for each env of a VectorLoop's range.

        `count` is how many questions the Loop has asked before.
        """
        check_question(self._model.cls, method, inputs)
        rows, form = {}, list[Hashable]([method])
        for key, value in inputs.items():
            value = in_use(self._model.spaces.observation, value) if key == "obs" else value
            wide = key == "obs" and self._obs_has_float64
            rows[key] = map_nest(functools.partial(_as_rows, key, envs, wide), value)
            form += [(path, x.dtype, x.shape) for path, x in leaves(rows[key], key)]
        if not self._waiting:
            self._loop.call_soon(self._flush)
        answer = self._loop.create_future()
        self._waiting.append(_Question(version, tuple(form), method, rows, envs, count, answer))
        return answer

    def _flush(self) -> None:
        waiting = [x for x in self._waiting if not x.answer.cancelled()]
        oldest = min((x.version for x in waiting), default=0)
        # Loops with newer weights wait for the others, so that their later passes are shared.
        self._waiting, groups = [x for x in waiting if x.version != oldest], defaultdict(list)
        for question in waiting:
            if question.version == oldest:
                groups[question.form].append(question)
        for group in groups.values():
            envs = np.array([x.envs for x in group]).ravel()
            counts = np.repeat([x.asked_before for x in group], len(envs) // len(group))
            inputs = concatenate([x.inputs for x in group])
            outputs = self._send(Questions(group[0].method, oldest, inputs, envs, counts))
            if outputs.done():
                _deliver(group, outputs)
            else:
                outputs.add_done_callback(functools.partial(_deliver, group))
        if self._waiting:  # The next flush comes after the answered Loops have asked again.
            self._loop.call_soon(self._flush)


def check_question(model: type, method: str, inputs: object) -> None:
    if method not in (methods := _own_methods(model)):
        hint = "Use agent.act." if method == "act" else suggest(method, methods)
        raise ValueError(
            f"agent.query can ask only a public method of {model.__name__}'s own that takes a "
            f"Batch, and {method!r} is not one. {hint}"
        )
    if not (isinstance(inputs, dict) and inputs):
        raise TypeError(
            f"agent.query takes its inputs by name, as in {{'obs': step.obs}}, but got "
            f"{inputs!r:.80}."
        )


@functools.cache
def _own_methods(model: type) -> frozenset[str]:
    """The methods that torch and our base classes add are for building and training a model."""
    ours = {*vars(Model), *vars(OffPolicyModel)} - {"value"}
    return frozenset(
        name
        for name, function in inspect.getmembers_static(model, inspect.isfunction)
        if not (name.startswith("_") or name in ours or function is vars(nn.Module).get(name))
    )


def _as_rows(key: str, envs: int | range, keep_float64: bool, value: object) -> np.ndarray:
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"agent.query takes numbers and arrays, but its {key} has {value!r:.80}.")
    if array.dtype == np.float64 and not keep_float64:  # It would not mix with the weights.
        array = array.astype(np.float32)
    if isinstance(envs, int):
        return array[None]
    if array.shape[:1] != (len(envs),):
        raise ValueError(
            f"In a VectorLoop, agent.query needs a row for each of {len(envs)} envs, but its {key} "
            f"has shape {array.shape}."
        )
    return array


def _deliver(group: list[_Question], outputs: asyncio.Future[Nest]) -> None:
    for number, question in enumerate(group):
        if question.answer.cancelled() or outputs.cancelled():
            continue
        if error := outputs.exception():
            question.answer.set_exception(error)
        elif isinstance(question.envs, int):
            question.answer.set_result(take(outputs.result(), number))
        else:
            width = len(question.envs)
            rows = slice(number * width, (number + 1) * width)
            question.answer.set_result(take(outputs.result(), rows))

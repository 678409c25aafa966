"""Traces a policy's deterministic `act` with `torch.export`. Both kinds of file that `asyncrl
export` writes are made from this trace."""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from numpy.typing import DTypeLike
from torch import nn

from asyncrl.data import Batch, Nest, leaves, map_nest
from asyncrl.envs import masks
from asyncrl.errors import ConfigError
from asyncrl.policy.policy import Policy
from asyncrl.spaces import blank, choices, map_space


class Acting(nn.Module):
    """Maps the inputs that `examples` names, in order, to the env's action and any next state."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.model, self._masked = policy.model, policy.masked
        self._names = list(self.examples(1))

    def forward(self, *arguments: Nest) -> Nest:
        inputs = Batch(zip(self._names, arguments, strict=True))
        if self._masked:
            mask = inputs[masks.KEY] if masks.KEY in inputs else inputs.obs[masks.KEY]
            inputs[masks.KEY] = torch.cat(
                [x.reshape(x.shape[0], -1).bool() for _, x in leaves(mask)], 1
            )
        outputs = self.model.act(inputs, deterministic=True)
        action = self.model.to_env(outputs["action"])
        return (action, outputs["next_state"]) if self.model.state_size else action

    def examples(self, rows: int) -> dict[str, Nest]:
        """Make inputs by name, which are random but the same at each call."""
        model: Any = self.model
        random = np.random.default_rng(0)
        inputs = {"obs": map_space(lambda x: _draw(x, rows, random), model.actor_space)}
        if self._masked and not masks.in_observation(model.actor_space):
            inputs[masks.KEY] = random.random((rows, choices(model.action_space).sum())) < 0.7
        if model.state_size:
            inputs["state"] = random.uniform(-1, 1, (rows, model.state_size)).astype(np.float32)
        return map_nest(torch.from_numpy, inputs)

    def describe(self) -> tuple[dict[str, Nest], dict[str, Nest]]:
        """Describe the type and the shape of each input, and of each output."""
        inputs = map_nest(lambda x: _describe(x.numpy().dtype, x.shape[1:]), self.examples(1))
        outputs = {
            "action": map_space(lambda x: _describe(x.dtype, x.shape), self.model.action_space)
        }
        if self.model.state_size:
            outputs["state"] = inputs["state"]
            inputs["state"] += ": zeros at an episode's start, and then the last call's"
        return inputs, outputs


def trace(acting: Acting) -> torch.export.ExportedProgram:
    # Two rows, because export takes a size of one to be fixed.
    arguments = tuple(acting.examples(2).values())
    rows = map_nest(lambda _: {0: torch.export.Dim.DYNAMIC}, arguments)
    try:
        return torch.export.export(acting, arguments, dynamic_shapes=(rows,))
    except Exception as error:
        raise ConfigError(
            f"torch.export cannot trace {type(acting.model).__name__}.act: {first_line(error)}\n"
            "Write it with tensor operations only, with no `if`, `len` or `.item()` on a tensor. "
            "Or use the policy through asyncrl.load."
        ) from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _draw(space: Any, rows: int, random: np.random.Generator) -> np.ndarray:
    first = blank(space, rows)
    if not isinstance(space, Box):
        counts = 2 if isinstance(space, MultiBinary) else choices(space).reshape(space.shape)
        return first + random.integers(0, counts, first.shape).astype(space.dtype)
    # Bounds may be infinite, or so wide that a network would overflow.
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    whole = space.dtype.kind != "f"
    near, reach = np.clip(0, low, high), 255 if whole else 3
    x = random.uniform(np.maximum(low, near - reach), np.minimum(high, near + reach), first.shape)
    return (x.round() if whole else x).astype(space.dtype)


def _describe(dtype: DTypeLike, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{', '.join(['batch', *map(str, shape)])}]"

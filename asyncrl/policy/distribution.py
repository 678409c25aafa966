"""The distribution over actions that `Policy.distribution` returns to a user. It wraps the model's
torch distribution, and works in numpy and in the env's own units."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple
from torch import Tensor

from asyncrl.data import Nest, leaves, map_nest, stack
from asyncrl.envs import contract
from asyncrl.models.actions import ILLEGAL, ToEnv
from asyncrl.models.distributions import Joint
from asyncrl.spaces import as_nest, unstack


class ActionDistribution:
    """A distribution over actions. If it is from `distribution_batch`, each result has rows.

    For a Dict or Tuple of actions, `distribution[key]` is the distribution of one part.
    """

    def __init__(self, raw: Any, space: Space[Nest], to_env: ToEnv, rows: int | None) -> None:
        self._raw, self._space, self._to_env, self._rows = raw, space, to_env, rows
        self._device = next(to_env.buffers()).device

    @torch.no_grad()
    def sample(self) -> Nest:
        """Draw a random action that the env accepts."""
        return self._as_action(self._raw.sample())

    @torch.no_grad()
    def mode(self) -> Nest:
        """The deterministic action."""
        mode = self._raw.mode  # A property in torch.distributions.
        return self._as_action(mode() if callable(mode) else mode)

    @torch.no_grad()
    def log_prob(self, action: Nest) -> Any:
        """The log-probability of a whole action: -inf if illegal, and for a Box before clipping."""
        try:
            action = contract.reader(self._space, "action", self._leading)(action)
        except contract.Breach as breach:
            raise ValueError(f"log_prob takes an action for each observation: {breach}.") from None
        raw = self._to_env.inverse(action if self._leading else stack([action]))
        log_prob = self._raw.log_prob(map_nest(lambda x: torch.tensor(x, device=self._device), raw))
        log_prob = log_prob.masked_fill(log_prob < ILLEGAL / 2, -torch.inf)
        return self._as_numpy(log_prob - self._log_scale())

    @torch.no_grad()
    def entropy(self) -> Any:
        """The entropy of a whole action, in nats. For a Box, it is that before clipping."""
        return self._as_numpy(self._raw.entropy() + self._log_scale())

    @property
    def probs(self) -> np.ndarray:
        """The probability of each choice, from the space's `start`, or of each 1 of a MultiBinary.

        A MultiDiscrete has a row of choices for each element, padded with zeros.
        """
        self._check_whole()
        if isinstance(self._space, Box):
            raise TypeError("Box actions have no probs. Use mean, std or log_prob(action).")
        return self._as_numpy(self._raw.probs)

    @property
    def mean(self) -> np.ndarray:
        """The mean of a Box action, before clipping."""
        box = self._box()
        return self._as_numpy(box.centre + box.radius * self._raw.mean)

    @property
    def std(self) -> np.ndarray:
        """The standard deviation of a Box action, before clipping."""
        return self._as_numpy(self._box().radius * self._raw.stddev)

    def __getitem__(self, key: Hashable) -> "ActionDistribution":
        if not isinstance(self._raw, Joint):
            raise TypeError(f"Only Dict and Tuple actions have parts, and these are {self._space}.")
        space, parts = self._space[key], self._raw.parts[key]  # type: ignore[index]
        raw = Joint(parts) if isinstance(parts, dict | tuple) else parts
        return ActionDistribution(raw, space, ToEnv(space).to(self._device), self._rows)

    @property
    def _leading(self) -> tuple[int, ...]:
        return () if self._rows is None else (self._rows,)

    def _check_whole(self) -> None:
        if isinstance(self._space, Dict | Tuple):
            first = next(leaves(as_nest(self._space), "distribution"))[0]
            raise TypeError(f"These actions have several parts. Choose one, as in {first}.")

    def _box(self) -> Any:
        self._check_whole()
        if not isinstance(self._space, Box):
            raise TypeError(
                f"Only Box actions have a mean and a std. For {self._space}, use probs."
            )
        return self._to_env.boxes()[0]

    def _log_scale(self) -> float:
        """How much the log-density falls when actions are stretched from [-1, 1] to the bounds."""
        return sum(x.radius[x.radius > 0].log().sum().item() for x in self._to_env.boxes())

    def _as_action(self, raw: Nest) -> Nest:
        action = map_nest(lambda x: x.numpy(force=True), self._to_env(raw))
        return action if self._leading else unstack(self._space, action)[0]

    def _as_numpy(self, x: Tensor) -> Any:
        array = x.numpy(force=True).astype(np.float64)
        return array if self._leading else array[0]

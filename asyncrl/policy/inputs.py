"""Prepares the inputs of a loaded `Policy`: it checks the user's observations, and keeps each row's
recurrent state between calls."""

import contextlib
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.data import Nest, leaves, stack
from asyncrl.envs.contract import Breach, reader
from asyncrl.models import Model, OffPolicyModel
from asyncrl.spaces import OWN, STATE, as_nest, in_use


class ObservationReader:
    """Checks `one` observation or a `batch` against the model's spaces, and returns rows."""

    def __init__(self, model: Model) -> None:
        self._model, self._readers = model, dict[tuple[int, ...], list[Callable[[Nest], Nest]]]()
        keys = getattr(model.observation_space, "spaces", None)
        self._has_added_key = isinstance(keys, dict) and keys.keys() == {OWN, STATE}

    def one(self, obs: Nest) -> Nest:
        try:
            return stack([self._read(obs, ())])
        except Breach as breach:
            hint = ""
            with contextlib.suppress(Breach):
                self._read(obs, (self._rows(obs),))
                hint = " For a batch, use act_batch, value_batch or distribution_batch."
            raise ValueError(
                f"A policy takes one observation of its env: {breach}.{hint}"
            ) from None

    def batch(self, obs: Nest) -> Nest:
        with contextlib.suppress(Breach):
            self._read(obs, ())
            raise ValueError(
                "This is one observation, but a batch has a first axis of rows. "
                "Use act, value or distribution."
            )
        try:
            return self._read(obs, (self._rows(obs),))
        except Breach as breach:
            raise ValueError(
                f"A batch is observations as a vector env gives them: {breach}."
            ) from None

    def _keyed(self, obs: Nest) -> Nest:
        """Put a plain observation under the key that training added to set it beside
        `env.state()`."""
        return {OWN: obs} if self._has_added_key and not isinstance(obs, Mapping) else obs

    def _rows(self, obs: Nest) -> int:
        space = self._model.actor_space
        parts = dict(leaves(in_use(space, self._keyed(obs)), "obs"))
        # Or a list of n Tuples of n would be read with its rows as columns.
        if parts.keys() != (wanted := dict(leaves(as_nest(space), "obs"))).keys():
            raise Breach(f"it must have an array of rows at {', '.join(wanted)}")
        for path, part in parts.items():
            with contextlib.suppress(TypeError):
                if len(part):
                    continue
            raise Breach(f"{path} has no rows")
        return len(part)

    def _read(self, obs: Nest, leading: tuple[int, ...]) -> Nest:
        model, obs = self._model, self._keyed(obs)
        actor, critic = model.actor_space, model.critic_space
        if leading not in self._readers:
            self._readers[leading] = [reader(x, "obs", leading) for x in (actor, critic)]
        read_actors, read_critics = self._readers[leading]
        seen = in_use(actor, read_actors(obs))
        if critic is not actor and model.preprocess.serves_critic(obs):
            seen |= in_use(critic, read_critics(obs))
        return seen


class EpisodeMemory:
    """Keeps each row's recurrent state, and its step in the episode for exploration noise."""

    def __init__(self, model: Model) -> None:
        self._model, self._kept = model, dict[str, np.ndarray]()

    def reset(self, rows: ArrayLike | None) -> None:
        if rows is None:
            self._kept = {}
            return
        flags = read_flags(rows, self._rows() or np.size(rows), "The argument of reset")
        for array in self._kept.values():
            array[flags] = 0

    def inputs(self, rows: int) -> dict[str, np.ndarray]:
        model, same = self._model, self._rows() == rows
        if "state" in self._kept and not same:
            raise ValueError(
                f"This recurrent policy remembers the episodes of {self._rows()} rows, but got "
                f"{rows}. Keep each env in its row, or call policy.reset() to start afresh."
            )
        fresh: dict[str, np.ndarray] = {}
        if model.state_size:
            fresh["state"] = np.zeros((rows, model.state_size), np.float32)
        if isinstance(model, OffPolicyModel):
            fresh["env"] = int(model.env_count) + np.arange(rows)
            fresh["episode_step"] = np.zeros(rows, np.int64)
        return fresh | self._kept if same else fresh

    def advance(self, inputs: dict[str, Nest], outputs: dict[str, Nest]) -> None:
        self._kept = {"state": outputs["next_state"].copy()} if "state" in inputs else {}
        if "episode_step" in inputs:
            self._kept["episode_step"] = inputs["episode_step"] + 1

    def _rows(self) -> int:
        return max(map(len, self._kept.values()), default=0)


def read_flags(flags: ArrayLike, rows: int, name: str) -> np.ndarray:
    """Accept only an array of bools, because 0 and 1 could also be the numbers of rows."""
    array = np.asarray(flags)
    if array.dtype != bool or array.shape != (rows,):
        raise ValueError(
            f"{name} must have a bool for each row, as `terminated | truncated` does, but is "
            f"{array.dtype} of shape {array.shape}, for {rows} rows."
        )
    return array

"""A replay buffer for an env of tensors, whose observations and actions stay on their device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from asyncrl.compute.transfers import download, upload
from asyncrl.data import FIRST_STEP, Batch, Nest, assign, leaves, length, map_nest, take
from asyncrl.replay.buffer import Buffer

_ON_THE_HOST = ("reward", "terminated", "truncated", "env", "version", "valid")


class TensorBuffer(Buffer):
    """The base class gets each step's reward and flags, and its `row` in rings on the device.

    So it finds episodes, n-step returns and priorities as usual, and `read` then fills in the rest.
    In place of observations it gets zeros, or a 1 where an `obs` is not the last `next_obs`.
    """

    def __init__(self, *args: Any, device: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rings_device = torch.device(device)
        self._rings: dict[str, Nest] = {}
        self._last_next_obs: Nest = None

    def insert(self, steps: Mapping[str, Nest]) -> None:
        last = take(steps["obs"], np.s_[:1]) if self._last_next_obs is None else self._last_next_obs
        before = map_nest(lambda x, y: torch.cat([x, y[:-1]]), last, steps["next_obs"])
        self._last_next_obs = take(steps["next_obs"], np.s_[-1:])
        unequal = map_nest(lambda x, y: (x != y).reshape(*x.shape[:2], -1), before, steps["obs"])
        breaks = torch.cat([x for _, x in leaves(unequal)], -1).any(-1)
        small = {key: steps[key] for key in _ON_THE_HOST if key in steps} | {"obs": breaks}
        small = map_nest(Tensor.numpy, download(small))
        valid = small.get("valid", np.ones_like(small["obs"]))
        rows = (self.inserted - 1 + valid.cumsum().reshape(valid.shape)) % self.capacity
        super().insert(_with_rows(small, rows))
        large = {key: x for key, x in steps.items() if key not in _ON_THE_HOST}
        kept = upload(np.flatnonzero(valid), self._rings_device)
        self._write(rows[valid], map_nest(lambda x: x.flatten(0, 1)[kept], large))

    def read(self, ids: ArrayLike, n_step: ArrayLike | None = None) -> Batch:
        batch = super().read(ids, n_step)
        if FIRST_STEP in batch:
            self._fill(batch[FIRST_STEP])
        return self._fill(batch)

    def state_dict(self, count: int | None = None) -> dict[str, Any]:
        """It has the form of any other buffer's, so that either kind can load it."""
        if not (state := super().state_dict(count)):
            return state
        steps = {key: x for key, x in state["fields"].items() if key in _ON_THE_HOST}
        rows = upload(state["fields"]["row"], self._rings_device)
        steps |= map_nest(Tensor.numpy, download(take(self._rings, rows)))
        return _state_of(steps, state["ahead"])

    def extend(self, state: dict[str, Any]) -> None:
        if not state:
            return
        (saved := Buffer(min(length(state["fields"]["reward"]), self.capacity))).extend(state)
        steps = saved.read(np.array(saved.ids), 1)
        rows = (self.inserted + np.arange(len(saved))) % self.capacity
        small = {key: steps[key] for key in _ON_THE_HOST if key in steps}
        super().extend(_state_of(_with_rows(small | {"obs": rows < 0}, rows), state["ahead"]))
        large = {k: steps[k] for k in (*state["fields"], "obs", "next_obs") if k not in small}
        self._write(rows, map_nest(lambda x: upload(x, self._rings_device), large))

    def _write(self, rows: np.ndarray, steps: dict[str, Nest]) -> None:
        self._rings = self._rings or map_nest(
            lambda x: x.new_empty((self.capacity, *x.shape[1:])), steps
        )
        assign(self._rings, upload(rows, self._rings_device), steps)

    def _fill(self, batch: Any) -> Batch:
        """Fields named `next_...` are those of a transition's last step."""
        for prefix in ("next_", "") if "row" in batch else ("next_",):
            rows = upload(batch.pop(f"{prefix}row"), self._rings_device)
            for key, ring in self._rings.items():
                if key.startswith("next_") == bool(prefix):
                    batch[key] = take(ring, rows)
        return batch


def _with_rows(small: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
    breaks = small["obs"][..., None]
    observations = {"obs": breaks, "next_obs": np.zeros_like(breaks)}
    return small | observations | dict.fromkeys(("row", "next_row", "action"), rows)


def _state_of(steps: dict[str, Nest], ahead: np.ndarray) -> dict[str, Any]:
    """The `state_dict` of a buffer with those steps, and with `ahead` as the links between them."""
    (buffer := Buffer(length(steps["reward"]))).insert(map_nest(lambda x: x[:, None], steps))
    return buffer.state_dict() | {"ahead": ahead}

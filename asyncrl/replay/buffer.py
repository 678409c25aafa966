"""The replay buffer that samplers read as `self.replay`, and that `Replay` serves to others."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from asyncrl.data import FIRST_STEP, Batch, Nest, leaves, map_nest, take
from asyncrl.replay import memory
from asyncrl.replay.episodes import Episodes
from asyncrl.replay.storage import REQUIRED, Storage, example_of
from asyncrl.replay.sum_tree import SumTree

_LEAST_PRIORITY = 1e-6
"""The floor of priorities, so that one error of 0 does not lose a step for ever."""


class Buffer:
    """A step is drawn in proportion to `priority ** alpha` (Schaul et al. 2016).

    A new step has the greatest priority so far. With `alpha` 0, all steps are equally likely.
    With `first_steps`, transitions of several steps also give `Batch.one_step` what it needs.
    """

    def __init__(
        self,
        capacity: int,
        n_step: int = 1,
        gamma: float = 0.99,
        alpha: float = 0.0,
        seed: int | None = None,
        device: str | None = None,
        first_steps: bool = False,
    ) -> None:
        self._device, self._first_steps = device, first_steps
        self.capacity, self._n_step, self._gamma, self._alpha = capacity, n_step, gamma, alpha
        self._random = np.random.default_rng(seed)
        self.inserted = 0
        """The number of steps inserted so far, which is also the id of the next step."""
        self.clear()

    def __len__(self) -> int:
        return len(self._storage or ())

    @property
    def nbytes(self) -> int:
        tree = 2 * self._tree.weights.nbytes if self._tree else 0
        return tree + (self._storage.nbytes if self._storage else 0)

    @property
    def mass(self) -> float:
        """The sum of `priority ** alpha` over all steps, which is their number if `alpha` is 0."""
        return self._tree.total if self._tree else len(self)

    def clear(self) -> None:
        self._storage: Storage | None = None
        self._tree: SumTree | None = None
        self._episodes: Episodes | None = None
        self.greatest_priority = 1.0
        """The priority that a new step gets."""
        self.least_chance = math.inf
        """The least `priority ** alpha` that has been drawn since this was last set."""

    def insert(self, steps: Mapping[str, Nest]) -> None:
        """Add `[time, batch]` steps. A column continues the last one with its `env`, or index."""
        time, width = checked_shape(steps)
        if time * width > self.capacity:
            raise ValueError(
                f"{time * width:,} steps at once exceed a capacity of {self.capacity:,}."
            )
        if self._storage is None:
            step = take(dict(steps), (0, 0))
            others = {key: x for key, x in step.items() if key not in ("obs", "next_obs")}
            size = memory.step_bytes(step["obs"], others, True)
            memory.check_fits(self.capacity, size, "capacity", memory.total())
            self._storage = self._new_storage(step)
        self._count(self._storage.add(dict(steps)))

    def sample(self, *shape: int, beta: float = 1.0) -> Batch:
        """Transitions with these leading axes, each with its `id` and its importance `weight`.

        The weight is `probability ** -beta`, over the greatest along the last axis.
        """
        ids, weight = self.draw(*shape, beta=beta)
        return Batch(self.read(ids), weight=weight)

    def draw(self, *shape: int, beta: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Draw the ids and the weights of a sample, without reading its transitions."""
        if not self._storage:
            raise ValueError("The buffer is empty, so there is nothing to sample.")
        count = math.prod(shape)
        if self._tree:
            slots = self._tree.find(self._random.random(count) * self._tree.total)
            chances = self._tree.weights[slots].reshape(shape)
            weight = (chances.min(-1, keepdims=True) / chances) ** beta
            self.least_chance = min(self.least_chance, float(chances.min()))
        else:
            slots, weight = self._random.integers(len(self), size=count), np.ones(shape)
        return self._storage.ids(slots).reshape(shape), weight.astype(np.float32)

    def read(self, ids: ArrayLike, n_step: ArrayLike | None = None) -> Batch:
        """A copy of the transitions that start at ids of any shape, each with a `weight` of 1.

        `n_step`, one for all or one for each, stands in for the buffer's own.
        """
        storage, ids = self._holding(ids)
        steps = self._n_step if n_step is None else np.broadcast_to(n_step, ids.shape).ravel()
        batch = storage.read(slots := storage.slots(ids.ravel()), steps, self._gamma)
        # By the arguments, so that a sampler's batches all have the same fields.
        several = self._n_step > 1 if n_step is None else np.ndim(n_step) or np.max(n_step) > 1
        if self._first_steps and several:
            batch[FIRST_STEP] = storage.read_outcome(slots, self._gamma)
        batch = batch.map(lambda array: array.reshape(*ids.shape, *array.shape[1:]))
        return Batch(batch, id=ids.copy(), weight=np.ones(ids.shape, np.float32))

    @property
    def ids(self) -> range:
        """The ids of the steps that it holds, oldest first. Several envs are interleaved."""
        return range(self.inserted - len(self), self.inserted)

    def episode(self, id: int) -> np.ndarray:
        """The ids of that step's episode in order, as far as it is held. It may be in play."""
        return self._episodes_of(id).whole(id)

    def extent(self, ids: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """How many held steps of its episode come before each step, and how many after."""
        return self._episodes_of(ids).extent(np.asarray(ids))

    def shift(self, ids: ArrayLike, offsets: ArrayLike) -> np.ndarray:
        """The ids so many steps later in the same episodes, stopping at either end.

        The two broadcast, so offsets of `[time, 1]` give `[time, rows]`.
        """
        return self._episodes_of(ids).shift(np.asarray(ids), np.asarray(offsets))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Set the priorities of steps. Steps that have since been overwritten are ignored."""
        ids, priorities = np.ravel(ids), np.ravel(priorities).astype(np.float64)
        if len(ids) != len(priorities):
            raise ValueError(f"There are {len(ids)} ids, but {len(priorities)} priorities.")
        if (odd := priorities[~(np.isfinite(priorities) & (priorities >= 0))]).size:
            raise ValueError(f"A priority must be finite and at least 0, but one is {odd[0]}.")
        if self._tree and self._storage:
            slots = self._storage.slots(ids)
            kept = priorities[slots >= 0].clip(_LEAST_PRIORITY)
            self.greatest_priority = float(kept.max(initial=self.greatest_priority))
            self._tree.set(slots[slots >= 0], kept**self._alpha)

    def state_dict(self, count: int | None = None) -> dict[str, Nest]:
        """A copy of the newest `count` steps, or of all."""
        count = len(self) if count is None else min(count, len(self))
        return self._storage.state_dict(count) if self._storage and count else {}

    def extend(self, state: dict[str, Nest]) -> None:
        """Add the steps of a `state_dict`. They follow the steps of the one added before."""
        if state:
            if self._storage is None:
                self._storage = self._new_storage(example_of(state))
            self._count(self._storage.extend(state))

    def priorities(self) -> np.ndarray:
        """The priority of each step, oldest first. It is empty if sampling is uniform."""
        if not (self._tree and self._storage):
            return np.zeros(0)
        return self._tree.weights[self._storage.oldest_first()] ** (1 / self._alpha)

    def set_priorities(self, priorities: np.ndarray) -> None:
        """Set the priorities of the newest steps, given oldest first."""
        kept = priorities[max(len(priorities) - len(self), 0) :]
        self.update_priorities(np.arange(self.inserted - len(kept), self.inserted), kept)

    def _holding(self, ids: ArrayLike) -> tuple[Storage, np.ndarray]:
        ids, held = np.asarray(ids), self.ids
        if ids.dtype.kind not in "iu" or not ids.size:
            raise ValueError(f"Ids are whole numbers, and there must be one, but got {ids!r:.80}.")
        if self._storage is None or ids.min() < held.start or ids.max() >= held.stop:
            raise ValueError(f"Replay holds the ids in {held}, but not all of {ids!r:.80}.")
        return self._storage, ids

    def _episodes_of(self, ids: ArrayLike) -> Episodes:
        storage, _ = self._holding(ids)
        self._episodes = self._episodes or Episodes(storage)
        return self._episodes

    def _count(self, slots: np.ndarray) -> None:
        self.inserted += len(slots)
        if self._tree:
            self._tree.set(slots, self.greatest_priority**self._alpha)

    def _new_storage(self, step: dict[str, Nest]) -> Storage:
        self._tree = SumTree(self.capacity) if self._alpha else None
        return Storage(self.capacity, step, self.inserted, self._device)


def checked_shape(steps: Mapping[str, Nest]) -> tuple[int, int]:
    """Check steps that are to be inserted, and give the `[time, batch]` that their arrays share."""
    if missing := [key for key in REQUIRED if key not in steps]:
        raise ValueError(f"The steps have no {missing[0]}. They need {', '.join(REQUIRED)}.")
    if taken := steps.keys() & {"discount", "weight", "id", FIRST_STEP}:
        raise ValueError(f"Samples get a {min(taken)} of their own. Give yours another name.")
    shape = np.shape(steps["reward"])
    if len(shape) != 2 or 0 in shape:
        raise ValueError(
            f"Steps are [time, batch], but reward has shape {list(shape)}. "
            + "For the steps of one env, add an axis: array[:, None]." * (len(shape) == 1)
        )
    for key, nest in steps.items():
        for path, array in leaves(nest, key):
            if not isinstance(array, np.ndarray) or array.shape[:2] != shape:
                raise ValueError(
                    f"{path} must be a numpy array that starts with the axes {list(shape)}."
                )
    if any(steps[key].dtype != bool for key in ("terminated", "truncated")):
        raise ValueError("terminated and truncated must be arrays of bools.")
    forms = (map_nest(lambda x: [x.dtype, x.shape], steps[key]) for key in ("obs", "next_obs"))
    if next(forms) != next(forms):
        raise ValueError("obs and next_obs must have the same shapes and dtypes.")
    if not np.isfinite(steps["reward"]).all():
        raise ValueError("A reward is NaN or infinite.")
    if "env" in steps and len(set(steps["env"][0].tolist())) < shape[1]:
        raise ValueError("Each column needs an env of its own.")
    return shape[0], shape[1]

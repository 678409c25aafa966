"""The ring of steps inside a replay `Buffer`, read as transitions of one step or of several."""

from collections.abc import Mapping

import numpy as np

from asyncrl.data import Batch, Nest, assign, leaves, map_nest, take
from asyncrl.replay.frames import Frames

REQUIRED = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_APART = ("obs", "next_obs", "valid")


class Storage:
    """Ids count up from `first`, and step `i` is in slot `(i - first) % capacity`."""

    def __init__(
        self, capacity: int, step: Mapping[str, Nest], first: int, device: str | None = None
    ) -> None:
        """`step` is an example, with no leading axes."""
        self.capacity = capacity
        self._first = self._next = first
        self._form = form(step)
        self._frames = map_nest(lambda x: Frames(capacity, x.shape, x.dtype, device), step["obs"])
        self._fields = map_nest(
            lambda x: np.zeros((capacity, *x.shape), x.dtype),
            {key: x for key, x in step.items() if key not in _APART},
        )
        self._following = np.full(capacity, -1, np.int32)
        """The slot of the next step of the same episode, once that has come."""
        self.behind = np.zeros(capacity, np.int32)
        """For each slot, how many ids back the previous step of its episode is, or else 0."""
        self._latest: dict[int, int] = {}
        """The id of each env's last step."""

    def __len__(self) -> int:
        return min(self._next - self._first, self.capacity)

    @property
    def nbytes(self) -> int:
        parts = self._frames, self._fields, self._following, self.behind
        return sum(x.nbytes for _, x in leaves(parts))

    @property
    def held(self) -> range:
        """The ids of the steps in the ring."""
        return range(self._next - len(self), self._next)

    def slots(self, ids: np.ndarray) -> np.ndarray:
        """The slot of each id, or -1 for a step that has been overwritten."""
        held = (ids >= self._next - len(self)) & (ids < self._next)
        return np.where(held, (ids - self._first) % self.capacity, -1)

    def ids(self, slots: np.ndarray) -> np.ndarray:
        return self._next - 1 - (self._next - 1 - self._first - slots) % self.capacity

    def add(self, steps: Mapping[str, Nest]) -> np.ndarray:
        """Take in `[time, batch]`, at most `capacity` of them, and give their slots."""
        if (found := form(take(steps, (0, 0)))) != self._form:
            odd = min(found.items() ^ self._form.items())[0]
            raise ValueError(
                f"Every step needs the same fields, extras too. {odd} is "
                f"{found.get(odd, 'missing')} now, and was {self._form.get(odd, 'missing')}."
            )
        time, width = steps["reward"].shape
        valid = steps["valid"] if "valid" in steps else np.ones((time, width), bool)
        envs = steps["env"][0].tolist() if "env" in steps else list(range(width))
        before = self.slots(np.array([self._latest.get(env, -1) for env in envs]))
        ids = np.where(valid, self._next - 1 + valid.cumsum().reshape(time, width), -1)
        slots = np.where(valid, (ids - self._first) % self.capacity, -1)
        new, earlier = slots[valid], np.concatenate([before[None], slots[:-1]])

        linked = valid & (earlier >= 0)
        linked[0] &= ~(self._fields["terminated"][before] | self._fields["truncated"][before])
        linked[1:] &= ~(steps["terminated"] | steps["truncated"])[:-1]
        linked[0] &= ~np.isin(before, new)  # That step is about to be overwritten.
        pairs = map_nest(lambda *each: list(each), self._frames, steps["obs"], steps["next_obs"])
        for _, (frames, obs, next_obs) in leaves(pairs):
            places, continues = frames.store(obs, next_obs, before)
            frames.hold(new, places, valid, len(self))
            linked &= continues
        assign(self._fields, new, take({key: steps[key] for key in self._fields}, valid))
        self._following[new], self.behind[new] = -1, 0
        self._link(earlier[linked], slots[linked])
        self._latest.update(zip(envs, ids[-1].tolist(), strict=True))
        self._next += len(new)
        return new

    def read(self, slots: np.ndarray, n_step: int | np.ndarray, gamma: float) -> Batch:
        """Transitions of `n_step` steps, or of fewer where the episode or the data ends first.

        `reward` is their discounted sum, and `discount` is the factor on the value of `next_obs`.
        Fields named `next_...`, and the two flags, are those of the last step.
        """
        rewards, last = self._fields["reward"], slots
        reward, discount = rewards[slots].astype(np.float64), np.full(len(slots), float(gamma))
        for taken in range(1, np.max(n_step)):
            following = self._following[last]
            goes_on = (following >= 0) & (taken < n_step)
            last = np.where(goes_on, following, last)
            reward += goes_on * discount * rewards[last]
            discount[goes_on] *= gamma
        batch = Batch()
        for key, nest in self._fields.items():
            batch[key] = take(nest, last if _of_last_step(key) else slots)
        batch.obs = map_nest(lambda frames: frames.read(slots, following=False), self._frames)
        batch.next_obs = map_nest(lambda frames: frames.read(last, following=True), self._frames)
        batch.reward = reward.astype(np.float32)
        batch.discount = (discount * ~batch.terminated).astype(np.float32)
        return batch

    def read_outcome(self, slots: np.ndarray, gamma: float) -> dict[str, Nest]:
        """The fields in which transitions of one step differ from longer ones."""
        fields = {key: take(x, slots) for key, x in self._fields.items() if _of_last_step(key)}
        return fields | {
            "next_obs": map_nest(lambda frames: frames.read(slots, following=True), self._frames),
            "reward": self._fields["reward"][slots].astype(np.float32),
            "discount": (gamma * ~fields["terminated"]).astype(np.float32),
        }

    def oldest_first(self) -> np.ndarray:
        return self.slots(np.arange(self._next - len(self), self._next))

    def state_dict(self, count: int) -> dict[str, Nest]:
        """The newest `count` steps, oldest first, so that a ring of any capacity can load them.

        `ahead` is the distance from each step to the next one of its episode, or 0. It starts early
        enough to cover the older steps that the saved ones continue.
        """
        held = self.oldest_first()
        slots, following = held[-count:], self._following[held]
        ahead = np.where(following >= 0, (following - held) % self.capacity, 0)
        leads_here = np.arange(len(held)) + ahead >= len(held) - count
        return {
            "obs": map_nest(lambda x: x.read(slots[:1], False, on_host=True), self._frames),
            "frames": [frames.state_dict(slots) for _, frames in leaves(self._frames)],
            "fields": take(self._fields, slots),
            "ahead": ahead[leads_here.argmax() :].astype(np.int32),
        }

    def extend(self, state: dict[str, Nest]) -> np.ndarray:
        """Add the newest saved steps that fit, and give their slots. `add` never continues them."""
        count, rows = len(state["fields"]["reward"]), np.s_[-self.capacity :]
        filled, self._next = len(self), self._next + min(count, self.capacity)
        slots = self.oldest_first()[-count:]
        for (_, frames), saved in zip(leaves(self._frames), state["frames"], strict=True):
            frames.load(saved, rows, slots, filled)
        assign(self._fields, slots, take(state["fields"], rows))
        ahead = state["ahead"][-len(self) :]
        linked = self.oldest_first()[-len(ahead) :]
        self._following[linked], self.behind[slots] = -1, 0
        self._link(linked[ahead > 0], (linked + ahead)[ahead > 0] % self.capacity)
        return slots

    def _link(self, earlier: np.ndarray, later: np.ndarray) -> None:
        self._following[earlier], self.behind[later] = later, (later - earlier) % self.capacity


def _of_last_step(key: str) -> bool:
    return key.startswith("next_") or key in ("terminated", "truncated")


def example_of(state: dict[str, Nest]) -> dict[str, Nest]:
    """One step with the form of those in a `state_dict`."""
    return take({"obs": state["obs"], "next_obs": state["obs"], **state["fields"]}, 0)


def form(step: Mapping[str, Nest]) -> dict[str, str]:
    """The dtype and shape of each of one step's arrays."""
    fields = [leaves(nest, key) for key, nest in step.items() if key != "valid"]
    return {path: f"{x.dtype}{list(x.shape)}" for field in fields for path, x in field}

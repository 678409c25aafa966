"""The fragments that an actor's Loops are filling."""

from typing import Any

import numpy as np

from asyncrl.data import Nest, Step, assign, concatenate, leaves, map_nest, stack, take
from asyncrl.envs import contract, masks
from asyncrl.models.actions import ToEnv
from asyncrl.replay import packed_info
from asyncrl.replay.fragments import boundaries
from asyncrl.spaces import Spaces, blank, in_use

Lanes = Any
"""What indexes an axis of an array: an int, a slice or an array of ints."""

MOST_EXTRA_STEPS = 64
"""By which a fragment of a turn-based game may pass its length."""

_OWN_OUTPUTS = ("action", "log_prob", "version", "next_state")


class RolloutBuffer:
    """Preallocated `[time, lane]` arrays, with a lane for each env."""

    def __init__(
        self, spaces: Spaces, rollout: int, envs: range, vector: bool, off_policy: bool
    ) -> None:
        self.rollout, self._spaces = rollout, spaces
        self._to_env = ToEnv(spaces.action) if off_policy else None
        self._shape = shape = (rollout, len(envs))
        self.steps: dict[str, Nest] = {
            "reward": np.zeros(shape, np.float32),
            "terminated": np.zeros(shape, bool),
            "truncated": np.zeros(shape, bool),
            "env": np.broadcast_to(np.array(envs), shape),
        }
        if vector:
            self.steps["valid"] = np.zeros(shape, bool)
        self._vector = vector
        self._extras: dict[int, list[Nest]] = {}
        self._next = {"next_obs": blank(spaces.observation, *shape)}
        self._of_floats = all(x.dtype.kind == "f" for _, x in leaves(self._next))
        self._acts: dict[str, Nest] = {}

    def record(self, times: Lanes, lanes: Lanes, inputs: dict[str, Nest], outputs: Any) -> None:
        """Store a forward pass. Row `i` belongs to step `times[i]` of `lanes[i]`."""
        rows = {**inputs, **{key: outputs.pop(key) for key in _OWN_OUTPUTS if key in outputs}}
        rows["extras"] = outputs
        if not self._acts:
            self._acts = map_nest(lambda x: np.zeros((*self._shape, *x.shape[1:]), x.dtype), rows)
            if masks.KEY in rows:
                self._next[f"next_{masks.KEY}"] = np.ones_like(self._acts[masks.KEY])
        assign(self._acts, (times, lanes), rows)

    def add_extras(self, lane: int, extras: dict[str, Any], rows: int | None = None) -> None:
        """The next step's. A VectorLoop's have `rows`, and go under its first lane."""
        copied = map_nest(np.array, extras)
        for path, array in leaves(copied, "extras") if rows else ():
            if array.shape[:1] != (rows,):
                raise ValueError(f"{path} needs a row for each of {rows} envs, but is {array!r}.")
        self._extras.setdefault(lane, []).append(copied)

    def set_next(self, t: int, lane: Lanes, step: Step, rows: np.ndarray | None = None) -> None:
        """What follows step `t`. Of a VectorLoop's lanes, only `rows` are set."""
        values = {"next_obs": step.obs}
        if not self._of_floats:
            obs = in_use(self._spaces.observation, step.obs)
            contract.check_castable(self._next["next_obs"], obs, "agent.observe")
        if masks.KEY in self._acts:
            leading = getattr(rows, "shape", ())
            values[f"next_{masks.KEY}"] = masks.read_final(
                step.obs, step.info, self._spaces, leading
            )
        if rows is None:
            assign(self._next, (t, lane), values)
        else:
            assign(self._next, (t, lane.start + np.flatnonzero(rows)), take(values, rows))

    def obs_at(self, t: int, lane: Lanes) -> Nest:
        return take(self._acts["obs"], (t, lane))

    def next_obs_at(self, t: int, lane: Lanes) -> Nest:
        """What `set_next` last gave that step."""
        return take(self._next["next_obs"], (t, lane))

    def set_info(self, t: int, lane: Lanes, packed: np.ndarray) -> None:
        if packed_info.KEY not in self.steps:
            self.steps[packed_info.KEY] = np.zeros((*self._shape, packed.shape[-1]), np.uint8)
        self.steps[packed_info.KEY][t, lane] = packed

    def replace_action(self, t: int, lane: Lanes, action: Nest) -> None:
        """With the one that the Loop took in place of the agent's."""
        if self._to_env is None:
            raise ValueError(
                f"agent.observe got action {action!r}, which is not what agent.act returned, and "
                "an on-policy algorithm cannot learn from that. Give the changed action to "
                "self.step only, and the agent's own to agent.observe. If the Loop looks ahead, "
                "do so before the act that it plays, since observe completes the latest."
            )
        leading = (lane.stop - lane.start,) if self._vector else ()
        checked = contract.read_action(self._spaces.action, action, leading)
        if checked is None:
            raise ValueError(
                f"agent.observe got {action!r}, which is not in {self._spaces.action}."
            )
        raw = self._to_env.inverse(checked)
        if masks.KEY in self._acts and not masks.allows(
            self._acts[masks.KEY][t, lane], raw, self._spaces
        ):
            raise ValueError(f"agent.observe got {action!r}, which the {masks.KEY} forbids.")
        assign(self._acts["action"], (t, lane), raw)

    def remove(self, lanes: list[int]) -> dict[str, Nest]:
        """The full fragments of some lanes, as they travel. The lanes are then free."""
        columns = np.array(lanes)
        steps = map_nest(lambda array: array.take(columns, axis=1), self.steps | self._acts)
        times, among = np.nonzero(boundaries(steps))
        steps |= take(self._next, (times, columns[among]))
        self.steps["terminated"][:, columns] = self.steps["truncated"][:, columns] = False
        return _checked(steps, self._remove_extras(lanes))

    def _remove_extras(self, lanes: list[int]) -> dict[str, Nest]:
        fragments = [self._extras.pop(lane) for lane in lanes if lane in self._extras]
        if not fragments:
            return {}
        try:
            if any(len(steps) != self.rollout for steps in fragments):
                raise ValueError("some steps have none")
            columns = [stack(steps) for steps in fragments]
            if not self._vector:
                columns = [take(column, np.s_[:, None]) for column in columns]
            joined = map_nest(_numbers, concatenate(columns, axis=1))
            if next(leaves(joined))[1].shape[1] != len(lanes):
                raise ValueError("some steps have none")
        except ValueError as error:
            raise _uneven_extras(error) from None
        return joined


class RaggedRolloutBuffer(RolloutBuffer):
    """One policy's, for MultiAgentLoops: a lane is one agent of one env, at its own pace."""

    def __init__(self, spaces: Spaces, rollout: int, *args: Any) -> None:
        # One more row is for a move that still waits, and the last is for an act beside that move.
        super().__init__(spaces, rollout + MOST_EXTRA_STEPS + 2, *args)
        self.rollout, self.spare_row = rollout, rollout + MOST_EXTRA_STEPS + 1

    def take_spare(self, t: int, lane: int) -> None:
        """Make the act in the spare row that of step `t`."""
        assign(self._acts, (t, lane), take(self._acts, (self.spare_row, lane)))

    def complete(self, t: int, lane: int, step: Step, extras: Nest) -> None:
        for key in ("reward", "terminated", "truncated"):
            self.steps[key][t, lane] = getattr(step, key)
        self.set_next(t, lane, step)
        self.add_extras(lane, extras or {})

    def cut(self, t: int, lane: int) -> None:
        """Make step `t` the last of its episode, if it is not."""
        self.steps["truncated"][t, lane] |= not self.steps["terminated"][t, lane]

    def remove_rows(self, counts: dict[int, int]) -> dict[str, Nest]:
        """Completed steps of some lanes, as `ragged` has them. An act that waits moves up."""
        lanes, lengths = np.array(list(counts)), np.array(list(counts.values()))
        here = np.concatenate(list(map(np.arange, lengths))), lanes.repeat(lengths)
        rows = take(self.steps | self._acts | self._next, here)
        assign(self._acts, (0, lanes), take(self._acts, (lengths, lanes)))
        try:
            extras = map_nest(_numbers, stack([x for i in counts for x in self._extras.pop(i)]))
        except ValueError as error:
            raise _uneven_extras(error) from None
        return _checked(rows, extras) | {"lengths": lengths}

    def remove(self, lanes: Lanes) -> Any:
        """Its agent has already taken the rows out, and ships them in place of lanes."""
        return lanes


def _checked(steps: dict[str, Nest], extras: dict[str, Nest]) -> dict[str, Nest]:
    if shared := extras.keys() & steps["extras"].keys():
        raise ValueError(f"The Loop's extras and the model's outputs both have {min(shared)!r}.")
    steps["extras"] |= extras
    for name in ("reward", "obs", "next_obs"):
        for path, array in leaves(steps[name], name):
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise ValueError(
                    f"The Loop gave its agent a {path} that is NaN, infinite or too large for "
                    f"{array.dtype}. The env's own was finite, so check what the Loop does."
                )
    return steps


def _uneven_extras(error: ValueError) -> ValueError:
    return ValueError(
        f"agent.observe needs extras with the same keys and shapes at every step: {error}"
    )


def _numbers(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"they must be numbers, but one is {array.flat[0]!r}")
    # Python's floats would not mix with the model's.
    return array.astype(np.float32) if array.dtype == np.float64 else array

"""The fragments that an actor's Loops are filling.

They are columns of `[time, slot]` arrays. A *slot* is the index of an env in its process, or of one
agent of an env that has several.
"""

from typing import Any, NoReturn

import numpy as np

from asyncrl.data import Nest, Step, assign, concatenate, leaves, map_nest, stack, take
from asyncrl.envs import contract, masks
from asyncrl.models.actions import ToEnv
from asyncrl.replay import packed_info
from asyncrl.replay.fragments import boundaries
from asyncrl.spaces import Spaces, blank, in_use

Index = Any
"""What indexes an axis of an array: an int, a slice or an array of ints."""

MOST_EXTRA_STEPS = 64
"""A fragment of a turn-based game may pass its length by so many steps."""

_OWN_OUTPUTS = ("action", "log_prob", "version", "next_state")


class RolloutBuffer:
    """The arrays are allocated once, and a column is reused when its fragment has been sent."""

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

    def record(self, times: Index, slots: Index, inputs: dict[str, Nest], outputs: Nest) -> None:
        """Store a forward pass. Row `i` belongs to step `times[i]` of `slots[i]`."""
        rows = {**inputs, **{key: outputs.pop(key) for key in _OWN_OUTPUTS if key in outputs}}
        rows["extras"] = outputs
        if not self._acts:
            self._acts = map_nest(lambda x: np.zeros((*self._shape, *x.shape[1:]), x.dtype), rows)
            if masks.KEY in rows:
                self._next[f"next_{masks.KEY}"] = np.ones_like(self._acts[masks.KEY])
        if rows.keys() != self._acts.keys() or outputs.keys() != self._acts["extras"].keys():
            odd = (rows.keys() ^ self._acts.keys()) | (outputs.keys() ^ self._acts["extras"].keys())
            raise ValueError(
                f"Some steps have the model's output {min(odd)!r}, and others do not. If they came "
                "from agent.store, call agent.act for those too, and give your own action to "
                "self.step and agent.observe."
            )
        assign(self._acts, (times, slots), rows)

    def blank_outputs(self, rows: int, version: int) -> dict[str, Nest]:
        """For steps with no forward pass. `replace_action` must then give them their actions."""
        assert self._to_env
        action = self._to_env.inverse(blank(self._spaces.action, rows))
        return {"action": action, "version": np.full(rows, version)}

    def add_extras(self, slot: int, extras: dict[str, Nest], rows: int | None = None) -> None:
        """Keep the next step's extras. A VectorLoop's have `rows`, and go under its first slot."""
        copied = map_nest(np.array, extras)
        for path, array in leaves(copied, "extras") if rows else ():
            if array.shape[:1] != (rows,):
                raise ValueError(f"{path} needs a row for each of {rows} envs, but is {array!r}.")
        self._extras.setdefault(slot, []).append(copied)

    def set_next(self, t: int, slot: Index, step: Step, rows: np.ndarray | None = None) -> None:
        """Keep what follows step `t`. For a VectorLoop's slots, only `rows` are set."""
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
            assign(self._next, (t, slot), values)
        else:
            assign(self._next, (t, slot.start + np.flatnonzero(rows)), take(values, rows))

    def obs_at(self, t: int, slot: Index) -> Nest:
        return take(self._acts["obs"], (t, slot))

    def next_obs_at(self, t: int, slot: Index) -> Nest:
        """What `set_next` last gave that step."""
        return take(self._next["next_obs"], (t, slot))

    def set_info(self, t: int, slot: Index, packed: np.ndarray) -> None:
        if packed_info.KEY not in self.steps:
            self.steps[packed_info.KEY] = np.zeros((*self._shape, packed.shape[-1]), np.uint8)
        self.steps[packed_info.KEY][t, slot] = packed

    def replace_action(self, t: int, slot: Index, action: Nest) -> None:
        """Keep the action that the Loop took, in place of the agent's."""
        if self._to_env is None:
            refuse_changed_action(action)
        leading = (slot.stop - slot.start,) if self._vector else ()
        checked = contract.read_action(self._spaces.action, action, leading)
        if checked is None:
            raise ValueError(
                f"The agent was given {action!r}, which is not in {self._spaces.action}."
            )
        raw = self._to_env.inverse(checked)
        if masks.KEY in self._acts and not masks.allows(
            self._acts[masks.KEY][t, slot], raw, self._spaces
        ):
            raise ValueError(f"The agent was given {action!r}, which the {masks.KEY} forbids.")
        assign(self._acts["action"], (t, slot), raw)

    def remove(self, slots: list[int]) -> dict[str, Nest]:
        """Take out the full fragments of some slots, in the form in which they travel."""
        columns = np.array(slots)
        steps = map_nest(lambda array: array.take(columns, axis=1), self.steps | self._acts)
        times, among = np.nonzero(boundaries(steps))
        steps |= take(self._next, (times, columns[among]))
        self.steps["terminated"][:, columns] = self.steps["truncated"][:, columns] = False
        return _checked(steps, self._remove_extras(slots))

    def _remove_extras(self, slots: list[int]) -> dict[str, Nest]:
        fragments = [self._extras.pop(slot) for slot in slots if slot in self._extras]
        if not fragments:
            return {}
        try:
            if any(len(steps) != self.rollout for steps in fragments):
                raise ValueError("some steps have none")
            columns = [stack(steps) for steps in fragments]
            if not self._vector:
                columns = [take(column, np.s_[:, None]) for column in columns]
            joined = map_nest(_numbers, concatenate(columns, axis=1))
            if next(leaves(joined))[1].shape[1] != len(slots):
                raise ValueError("some steps have none")
        except ValueError as error:
            raise _uneven_extras(error) from None
        return joined


class RaggedRolloutBuffer(RolloutBuffer):
    """One policy's buffer for MultiAgentLoops, where each slot fills at its own pace."""

    def __init__(self, spaces: Spaces, rollout: int, *args: Any) -> None:
        # One more row is for a move that still waits, and the last is for an act beside that move.
        super().__init__(spaces, rollout + MOST_EXTRA_STEPS + 2, *args)
        self.rollout, self.spare_row = rollout, rollout + MOST_EXTRA_STEPS + 1

    def take_spare(self, t: int, slot: int) -> None:
        """Make the act in the spare row that of step `t`."""
        assign(self._acts, (t, slot), take(self._acts, (self.spare_row, slot)))

    def complete(self, t: int, slot: int, step: Step, extras: Nest) -> None:
        for key in ("reward", "terminated", "truncated"):
            self.steps[key][t, slot] = getattr(step, key)
        self.set_next(t, slot, step)
        self.add_extras(slot, extras or {})

    def cut(self, t: int, slot: int) -> None:
        """Make step `t` the last of its episode, if it is not."""
        self.steps["truncated"][t, slot] |= not self.steps["terminated"][t, slot]

    def remove_rows(self, counts: dict[int, int]) -> dict[str, Nest]:
        """Take out so many steps of each slot, as rows. An act that waits moves to the top."""
        slots, lengths = np.array(list(counts)), np.array(list(counts.values()))
        here = np.concatenate(list(map(np.arange, lengths))), slots.repeat(lengths)
        rows = take(self.steps | self._acts | self._next, here)
        assign(self._acts, (0, slots), take(self._acts, (lengths, slots)))
        try:
            extras = map_nest(_numbers, stack([x for i in counts for x in self._extras.pop(i)]))
        except ValueError as error:
            raise _uneven_extras(error) from None
        return _checked(rows, extras) | {"lengths": lengths}

    def remove(self, slots: Index) -> Nest:
        """Its agent has already taken the rows out, and ships them in place of slots."""
        return slots


def refuse_changed_action(action: Nest) -> NoReturn:
    raise ValueError(
        f"agent.observe got action {action!r}, which is not what agent.act returned, and "
        "an on-policy algorithm cannot learn from that. Give the changed action to "
        "self.step only, and the agent's own to agent.observe. If the Loop looks ahead, "
        "do so before the act that it plays, since observe completes the latest."
    )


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

"""Runs the user's callbacks, and holds what they have asked for."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asyncrl.attributes import Attributes
from asyncrl.attributes.views import ClassState
from asyncrl.envs.changes import Change, ChangeLog
from asyncrl.errors import suggest
from asyncrl.launch.child import is_a_part
from asyncrl.learners.own_state import parts_of
from asyncrl.rpc.remote import has_state
from asyncrl.rpc.services import blocking
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints, snapshot
from asyncrl.tally import Tally
from asyncrl.training.attempt import Attempt

_GIVEN = "learner", "run_dir", "services", "_built", "_requests"


class CallbackRunner:
    """The trainer calls `run` for each hook, and then acts on `stopped_by`, `to_save` and so on."""

    def __init__(self, attempt: Attempt, learner: Any, saved: Checkpoint) -> None:
        self.stopped_by: str | None = None
        self.to_save: list[str] = []
        self.tally = Tally()
        self.version = attempt.progress.version
        """The version of the next weights, which a change to the envs is published with."""
        self._plan, self._progress, self._folder = attempt.plan, attempt.progress, attempt.run
        self._callbacks: dict[str, tuple[Any, Attributes | None]] = {}
        self._classes: dict[str, ClassState] = {}
        self._running = ""
        state = saved.get("callbacks", {})

        def given() -> dict[str, Any]:
            return {"learner": learner} | parts_of(learner)

        for name, (cls, kwargs) in self._plan.config.callbacks.items():
            callback = cls(**kwargs)
            attributes = None
            if not has_state(cls):
                attributes = Attributes(callback, _GIVEN, given=given, trusted=True)
                self._classes[name] = ClassState(cls, given, "cpu", saved=is_a_part())
            callback.learner, callback.run_dir, callback._requests = learner, attempt.run, self
            vars(callback).setdefault("services", blocking(self._plan.spec.services))
            if name in state.get("states", {}):
                (attributes.load if attributes else callback.load_state_dict)(state["states"][name])
            self._callbacks[name] = callback, attributes
        for name in self._classes.keys() & state.get("classes", {}).keys():
            self._classes[name].load(state["classes"][name])
        earlier = [Change._make(x)._replace(version=0) for x in state.get("changes", ())]
        self._lasting = [x for x in earlier if x.callback in self._callbacks]
        """The changes without those that a later one has undone."""
        self.changes = ChangeLog(self._lasting)
        # Wrappers give their state a moment after the snapshot, and may then have had more.
        had = [x.get("changed", 0) for x in saved.get("wrappers", {}).values()]
        self._number = max([0, *had, *(x.number for x in earlier)])

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def run(self, hook: str, metrics: dict[str, Any]) -> None:
        for name, (callback, attributes) in self._callbacks.items():
            self._running = name
            result = getattr(callback, hook)(dict(metrics))
            if _is_false(result):
                self.stop()
            if attributes and hook == "on_start":
                attributes.excuse()

    def state_dict(self) -> dict[str, Any]:
        states = {
            name: attributes.state_dict()["changed"] if attributes else callback.state_dict()
            for name, (callback, attributes) in self._callbacks.items()
        }
        classes = {k: entries for k, x in self._classes.items() if (entries := x.state_dict())}
        return {"states": states, "classes": classes, "changes": self._lasting}

    def stop(self) -> None:
        self.stopped_by = self.stopped_by or f"callbacks.{self._running}"

    def save(self, name: str | None) -> Path:
        name = f"kept-{self._progress.env_steps:09d}" if name is None else name
        taken = r"best|last|[\d_]+|(step|superseded)-.*"
        if not re.fullmatch(r"\w[\w.-]{0,99}", str(name)) or re.fullmatch(taken, str(name)):
            raise ValueError(
                f"A callback cannot save as {name!r}. Use letters, digits, _ . or -, and not "
                "best, last, a number or step-N."
            )
        self.to_save.append(name)
        return Checkpoints(self._folder).path_of(name)

    def log(self, name: str, value: float) -> None:
        self.tally.add(f"callback/{name}", value)

    def change_envs(
        self, name: str, args: tuple[object, ...], kwargs: dict[str, object] | None
    ) -> None:
        """A wrong name is refused here, since a checkpoint that held it could never be resumed."""
        self._check_member(name, method=kwargs is not None)
        try:
            args, kwargs = snapshot((args, kwargs))
        except TypeError as error:
            raise TypeError(f"What an env is given for {name} is saved. {error}") from None
        self._number += 1
        change = Change(self._number, self.version, self._running, name, args, kwargs)
        self.changes.append(change)
        for place in reversed(range(len(self._lasting) if kwargs is None else 0)):
            if (earlier := self._lasting[place]).kwargs is not None:
                break  # That call may have read the attribute.
            if (earlier.callback, earlier.name) == (change.callback, name):
                del self._lasting[place]
        self._lasting.append(change)

    def _check_member(self, name: str, method: bool) -> None:
        source, kind = self._plan.spec.source, "method" if method else "attribute"
        if not self._plan.has_loops:
            raise RuntimeError(f"{self._plan.algorithm.__name__} has no training envs to change.")
        if source.config.backend == "envpool":
            raise RuntimeError("envpool's envs cannot be changed. Use env.backend=gymnasium.")
        if name not in source.members or (method and not source.members[name]):
            known = [k for k, x in source.members.items() if x == method and k[0] != "_"]
            raise AttributeError(
                f"A newly made {source.name} has no {kind} {name}. {suggest(name, known)}"
            )


def _is_false(result: object) -> bool:
    """Comparing numpy's or torch's numbers gives a bool of their own."""
    is_bool = isinstance(result, bool | np.bool_) or getattr(result, "dtype", None) is torch.bool
    return is_bool and not result

"""What callbacks do to the envs of a run: they set attributes and call methods."""

import bisect
import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from asyncrl.envs.backends import AnyEnv
from asyncrl.envs.contract import Breach
from asyncrl.envs.wrapper_state import WrapperState
from asyncrl.rpc.codec import record


@record
class Change(NamedTuple):
    number: int
    """The changes of a run are numbered from 1."""
    version: int
    """The version of the weights that the change is published with."""
    callback: str
    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object] | None
    """None sets the attribute to the one argument."""

    def make(self, env: AnyEnv) -> Any:
        """On the outermost layer that has the name, or in each env of a Gymnasium vector env.

        The result is awaitable if the method is an `async def`.
        """
        args, kwargs = copy.deepcopy((self.args, self.kwargs))
        for layer in _layers(env):
            if isinstance(layer, SyncVectorEnv):
                return [self.make(each) for each in layer.envs]
            if isinstance(layer, AsyncVectorEnv):
                if not all(layer.call("has_wrapper_attr", self.name)):
                    break
                if kwargs is None:
                    return layer.set_attr(self.name, [*args] * layer.num_envs)
                return layer.call(self.name, *args, **kwargs)
            if inspect.getattr_static(layer, self.name, self) is not self:
                if kwargs is None:
                    return setattr(layer, self.name, *args)
                return getattr(layer, self.name)(*args, **kwargs)
        raise Breach(f"callbacks.{self.callback} needs {self.name}, which only some envs have")


class ChangeLog(list[Change]):
    """An env's `WrapperState` counts what it has had, so that the two are saved together."""

    def due(self, wrappers: WrapperState, version: int) -> Iterator[Change]:
        """The changes that an env lacks to act with that version. Each then counts as made."""
        return self._until(wrappers, bisect.bisect(self, version, key=lambda x: x.version))

    def before(self, wrappers: WrapperState, saved: dict[str, Any]) -> Iterator[Change]:
        """The changes that a new env needs before its wrappers load a state with their effects."""
        return self._until(wrappers, self._count(saved.get("changed", 0)))

    def _count(self, number: int) -> int:
        return bisect.bisect(self, number, key=lambda x: x.number)

    def _until(self, wrappers: WrapperState, end: int) -> Iterator[Change]:
        for change in self[self._count(wrappers.changed) : end]:
            wrappers.changed = change.number
            yield change


def members_of(env: AnyEnv) -> dict[str, bool]:
    """The names that a `Change` can reach, and whether each is a method."""
    members: dict[str, bool] = {}
    for layer in _layers(env):
        if isinstance(layer, SyncVectorEnv):
            return members_of(layer.envs[0]) | members
        if isinstance(layer, AsyncVectorEnv):
            with contextlib.closing(layer.env_fns[0]()) as inner:
                return members_of(inner) | members
        own = {name: inspect.getattr_static(layer, name, None) for name in dir(layer)}
        members = {k: callable(x) or isinstance(x, classmethod) for k, x in own.items()} | members
    return members


def _layers(env: AnyEnv) -> Iterator[Any]:
    """Outermost first. A wrapper may pass on the reading of an attribute, but not its setting."""
    seen = set[int]()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        inner = (getattr(env, "__dict__", {}).get(name) for name in ("env", "aec_env"))
        env = next((x for x in inner if x is not None), getattr(env, "unwrapped", None))

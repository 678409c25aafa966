"""`Remote` classes, their marked methods, and the handles that call them."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from asyncrl.errors import suggest
from asyncrl.rpc.client import Client, MethodSpec

F = TypeVar("F", bound=Callable[..., Any])


class Remote:
    """An object that other parts call through a handle.

        class Novelty(Remote):
            @remote(batch=256)
            def score(self, obs): ...

        novelty = program.serve("novelty", Novelty)
        await novelty.score(obs)          # in any part that was given the handle

    Plain methods run one at a time on the object's own thread. `async def` methods interleave on
    its event loop. An object with `state_dict` and `load_state_dict` is saved in checkpoints.
    """

    async def main(self) -> Any:
        """Work of the object's own. It runs beside the calls and is cancelled at the end."""


@overload
def remote(method: F, /) -> F: ...
@overload
def remote(*, batch: int | None = None, in_flight: int | None = None) -> Callable[[F], F]: ...
def remote(
    method: F | None = None, /, *, batch: int | None = None, in_flight: int | None = None
) -> F | Callable[[F], F]:
    """Mark a method of a `Remote` as callable through its handle.

    With `batch`, each caller sends one row and gets one back. The method sees whichever rows are
    waiting, up to `batch`, stacked on a new first axis. `in_flight` bounds the unanswered calls of
    one process; further callers wait. It defaults to 256, or to twice `batch` if that is more.
    """
    for name, value in {"batch": batch, "in_flight": in_flight}.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ValueError(f"@remote({name}={value!r}) must be a whole number of at least 1.")

    def mark(method: F) -> F:
        if not callable(method):
            raise TypeError(f"@remote takes keywords only. Write @remote(batch={method!r}).")
        if method.__name__ == "main":
            raise TypeError("Remote.main runs by itself and cannot be @remote. Rename the method.")
        spec = MethodSpec(batch, in_flight or max(256, 2 * (batch or 0)))
        method._remote = spec  # type: ignore[attr-defined]
        return method

    return mark if method is None else mark(method)


def has_state(cls: type) -> bool:
    """Whether instances can be saved and restored."""
    return hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")


def remote_methods(cls: type) -> dict[str, MethodSpec]:
    """The methods that a handle offers. An override stays remote without being marked again."""
    methods = {"state_dict": MethodSpec(None, 256)} if has_state(cls) else {}
    for base in reversed(inspect.getmro(cls)):
        for name, member in vars(base).items():
            if isinstance(spec := getattr(member, "_remote", None), MethodSpec):
                methods[name] = spec
    return methods


class Handle:
    """The picklable name of a served `Remote`: `await handle.method(...)` calls it."""

    def __init__(self, name: str, cls: type) -> None:
        self._name = name
        self._methods = remote_methods(cls)
        vars(self).update({key: Method(name, key, spec) for key, spec in self._methods.items()})

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        raise AttributeError(
            f"{self._name} has no method {method!r} that is marked @remote. "
            + suggest(method, self._methods)
        )

    def __repr__(self) -> str:
        return f"Handle({self._name!r})"


@dataclass(frozen=True)
class Method:
    """One method of one handle."""

    part: str
    name: str
    spec: MethodSpec

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return await Client.current().channel(self.part).call(self.name, self.spec, args, kwargs)

    def start(self, /, *args: Any, **kwargs: Any) -> asyncio.Future[Any]:
        """Send the call before returning. For callers that bound their own calls in flight."""
        return Client.current().channel(self.part).start(self.name, args, kwargs)

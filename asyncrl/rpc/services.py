"""The handles of a run's Remotes, which a user's code gets as `self.services`."""

import functools
from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar

from asyncrl.errors import suggest
from asyncrl.rpc.remote import Handle
from asyncrl.rpc.worker import wait_for

H = TypeVar("H")


class Services(dict[str, H]):
    """Handles by their names in the config. A wrong name gets an error that says what to add."""

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"The run has no service {name!r}. Add services.{name}=my_module.MyRemote. "
            + (suggest(name, self) if self else "")
        )


class BlockingHandle:
    """A handle for plain code on a part's worker. A call blocks, and gives its result."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __getattr__(self, method: str) -> Callable[..., object]:
        if method.startswith("_"):
            raise AttributeError(method)
        return functools.partial(wait_for, getattr(self._handle, method))


def blocking(handles: Mapping[str, Handle]) -> Services[BlockingHandle]:
    return Services({name: BlockingHandle(handle) for name, handle in handles.items()})

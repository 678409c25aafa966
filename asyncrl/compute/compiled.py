"""Runs a train step or an act step compiled where torch can, and otherwise as plain Python."""

import ctypes
import gc
import operator
import platform
import sys
import threading
from collections.abc import Callable, Iterable
from itertools import chain
from time import perf_counter
from types import FunctionType
from typing import TYPE_CHECKING, Any

from torch import nn

from asyncrl.compute.cuda_graphs import CudaGraphs
from asyncrl.launch.heartbeat import excused

if TYPE_CHECKING:
    from asyncrl.compute.compiler import Compiler

_MOST_GRAPHS = 8
_MOST_IN_A_ROW = 4
"""The most graphs to build one after another, with no call that an earlier graph could serve."""
_MOST_REFUSALS = 3
"""The most failed compilations. A branch that cannot be compiled fails each time it is taken."""


class Compiled:
    """Each call is one graph, or wholly eager, so Python's side effects happen exactly once.

    The first call is eager: lazy state then exists before it is traced, and a mistake in the
    user's code has an ordinary traceback. Once it has stopped building graphs, it still uses those
    that it has.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        what: str,
        users: Callable[[], Iterable[object]] = tuple,
        branches: bool = False,
    ) -> None:
        """`what` names the function in messages. `users` gives the objects that it calls.

        With `branches`, the independent parts of a graph run on two of the CPU's threads.
        """
        self.seconds = 0.0
        """The time that has been spent on compiling."""
        self._function, self._what, self._users = function, what, users
        self._branches = branches
        self._methods = _Methods(())
        self._compiler: Compiler | None = None
        self._may_build = True
        self._lock = threading.Lock()
        self._building = self._abandoned = False
        self._graphs = self._in_a_row = self._refusals = 0
        self._compiled_calls = self._eager_calls = 0
        self._said: set[str] = set()
        self._cuda_graphs = CudaGraphs(lambda why: self._say(f"has no CUDA graph because {why}."))

    @property
    def in_use(self) -> bool:
        """Whether graphs have served at least half of the calls."""
        return self._compiled_calls >= max(self._eager_calls, 1)

    @property
    def replays(self) -> bool:
        """Whether at least half of the calls have replayed a CUDA graph."""
        return 2 * self._cuda_graphs.replays >= max(self._compiled_calls + self._eager_calls, 1)

    def abandon(self) -> bool:
        """Called from another thread. True means that the call is compiling, and will not run."""
        with self._lock:
            self._abandoned = self._abandoned or self._building
            return self._abandoned

    def __call__(self, *args: object) -> Any:
        if self._methods.replaced():
            self._compiler = None  # torch's guards miss a method that is replaced on its class.
        if self._compiler and (served := self._compiler.reuse(args)):
            self._in_a_row = 0
            self._compiled_calls += 1
            return served[0]
        refusal = None
        if self._may_build and self._eager_calls:
            served, refusal = self._build(args)
            if served:
                self._compiled_calls += 1
                return served[0]
        self._eager_calls += 1
        result = self._function(*args)  # First, in case the cause is an exception of its own.
        if refusal:
            self._say(f"runs eagerly {refusal}")
        return result

    def _say(self, news: str) -> None:
        if news not in self._said:
            self._said.add(news)
            print(f"{self._what} {news}", file=sys.stderr, flush=True)

    def _build(self, args: tuple[object, ...]) -> tuple[tuple[object, ...], str | None]:
        """Build and run a graph. Gives its result in a tuple, or the reason that it failed."""
        began, self._building = perf_counter(), True
        too_many = self._graphs == _MOST_GRAPHS or self._in_a_row == _MOST_IN_A_ROW
        with excused():
            from asyncrl.compute.compiler import Compiler, Refusal  # It takes seconds to import.

            if not self._compiler:
                self._compiler = Compiler(
                    self._function, self._end_building, self._cuda_graphs, self._branches
                )
            self._methods = _Methods(self._users())
            try:
                served = self._compiler.build(args, too_many)
            except Refusal as refusal:
                self._refusals += 1
                self._may_build = not refusal.final and self._refusals < _MOST_REFUSALS
                return (), str(refusal)
            finally:
                self._end_building()
                _release_free_memory()
                self.seconds += perf_counter() - began
        self._graphs += 1
        self._in_a_row += 1
        return served, None

    def _end_building(self) -> None:
        with self._lock:
            if self._abandoned:
                raise RuntimeError(f"{self._what} was abandoned while it was compiled.")
            self._building = False


def _release_free_memory() -> None:
    """glibc would keep the tens of megabytes that the compiler has used and freed."""
    if platform.libc_ver()[0] == "glibc":
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)


class _Methods:
    """The methods that the classes of some objects, and of their layers, had when this was made."""

    def __init__(self, objects: Iterable[object]) -> None:
        parts = (y for x in objects for y in (x.modules() if isinstance(x, nn.Module) else [x]))
        classes = {cls for part in parts for cls in type(part).__mro__} - {object, nn.Module}
        self._views = [vars(cls).values() for cls in classes]
        self._members = list(chain(*self._views))
        self._methods = _functions_among(self._members)

    def replaced(self) -> bool:
        """This is asked before every call, so it first checks whether anything has changed."""
        members, before = list(chain(*self._views)), self._members
        if len(members) == len(before) and all(map(operator.is_, members, before)):
            return False
        return _functions_among(members) != self._methods


def _functions_among(members: list[object]) -> list[FunctionType]:
    return [x for x in members if type(x) is FunctionType]

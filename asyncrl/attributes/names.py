"""Turns classes and functions into names such as `module:Class`, and back. A checkpoint uses the
names to rebuild the objects that a user's Learner, callback or wrapper, the owner, has made."""

import collections
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from asyncrl.attributes import generators, kinds

_HARMLESS = {
    *(*kinds.PLAIN, *kinds.CONTAINERS, *kinds.REDUCIBLE, *generators.TYPES),
    *(tuple, frozenset, complex, collections.Counter, collections.defaultdict),
    types.SimpleNamespace,
}
_SHARED_HOMES = "asyncrl", "gymnasium", "gym", "pettingzoo"


class Names:
    """The classes and functions that the saved state of one owner may name.

    A stranger's checkpoint can be loaded without trust into an owner that a library ships. So
    unless the owner is `trusted`, its state names only containers, values, generators, and what is
    from the user's code or from the owner's own package, and loading it imports nothing.
    """

    def __init__(self, owner: object, trusted: bool) -> None:
        self._home, self._trusted = kinds.home_of(type(owner)), trusted

    def name_of(self, named: object) -> str | None:
        """The name to save, or None if `find` could not give the same object back."""
        if isinstance(named, types.ModuleType):
            return f"{named.__name__}:" if self._trusted else None
        own = getattr(named, "__qualname__", None)
        name = f"{getattr(named, '__module__', None)}:{own}"
        if isinstance(named, type) or _look_up(name) is named:
            return name if self._allows(named) else None
        # Some of torch's functions have a qualified name whose class is not in any module.
        name = f"{getattr(named, '__module__', None)}:{getattr(named, '__name__', None)}"
        return name if _look_up(name) is named and self._allows(named) else None

    def may_bind(self, owner: object) -> bool:
        """Whether a method of `owner` may be saved. Even a path has methods that write files."""
        return self._trusted or self._is_own(type(owner))

    def find(self, name: str) -> Any:
        found = _look_up(name)
        if found is None:
            found = _find_class(name)
        if found is None and self._trusted:  # A method may import it only when it is called.
            try:
                importlib.import_module(name.partition(":")[0])
            except ImportError as error:
                raise LookupError(str(error)) from None
            found = _look_up(name)
        if found is None or not self._allows(found):
            raise LookupError(f"{name.replace(':', '.')} is not defined, or is not allowed")
        return found

    def _allows(self, named: object) -> bool:
        if self._trusted or (isinstance(named, type) and named in _HARMLESS):
            return True
        return isinstance(named, type | types.FunctionType) and self._is_own(named)

    def _is_own(self, named: object) -> bool:
        is_own = kinds.home_of(named) == self._home and self._home not in _SHARED_HOMES
        return is_own or kinds.is_users(named)


def _look_up(name: str) -> object:
    module, _, qualified = name.partition(":")
    found: object = sys.modules.get(module)
    for part in qualified.split(".") if qualified else ():
        found = getattr(found, "__dict__", {}).get(part)
    return found.__func__ if isinstance(found, staticmethod) else found


def _find_class(name: str) -> type | None:
    """Search all classes, since one from a script, a notebook or a function is in no module."""
    module, _, qualified = name.partition(":")
    alike = [cls for cls in _subclasses(object, set()) if cls.__qualname__ == qualified]
    exact = [cls for cls in alike if cls.__module__ == module]
    # A script is `__main__` in the run that it starts, and a module in one that is resumed.
    scripts = [x for x in alike if "__main__" in (module, x.__module__) and kinds.is_users(x)]
    return next(reversed(exact or scripts), None)


def _subclasses(cls: type, seen: set[int]) -> Iterator[type]:
    children: list[type] = type.__subclasses__(cls)
    for each in children:
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            yield from _subclasses(each, seen)

"""Saves two kinds of state that no `state_dict` has: class attributes, and the plain attributes of
a network's layers. Learners and callbacks add them to their checkpoints."""

import dis
import inspect
import types
import warnings
from collections.abc import Callable, Iterator, Mapping

from torch import nn

from asyncrl.attributes import kinds
from asyncrl.attributes.arrays import Device
from asyncrl.attributes.changes import Changes, Entries
from asyncrl.attributes.paths import join
from asyncrl.attributes.state import Attributes

Given = Callable[[], Mapping[str, object]]
"""A function that gives the objects which are saved elsewhere, by name."""


class _ViewedState:
    """Tracks changes in `views`. What cannot be saved may be a cache, so it only gets a warning."""

    def __init__(
        self,
        views: Mapping[str, kinds.View],
        given: Given,
        device: Device,
        trusted: bool,
    ) -> None:
        owner = types.SimpleNamespace(**views)
        self._attributes = Attributes(owner, (), device, given=given, trusted=trusted)

    def load(self, entries: Entries) -> None:
        self._attributes.reset()
        self._attributes.load(entries)

    def _saveable(self, changes: Changes) -> Entries:
        for path, value in changes.unsaved.items():
            warnings.warn(
                f"{path} holds a {type(value).__name__}, which a checkpoint cannot rebuild, so it "
                "is not saved. If a resumed run needs it, keep it in numbers, arrays or tensors.",
                stacklevel=1,
            )
        return changes.changed


class ClassState(_ViewedState):
    """The class attributes of a Learner or a callback."""

    def __init__(self, cls: type, given: Given, device: Device, saved: bool) -> None:
        """`saved` is true only in a run's own process. Elsewhere, other code shares the class."""
        shipped = "asyncrl", "builtins", "typing", "abc"
        bases = [base for base in cls.__mro__ if kinds.home_of(base) not in shipped]
        views = {base.__name__: _ClassView(base) for base in bases}
        super().__init__(views, given, device, trusted=True)
        self._saved, self._warned = saved, False

    def state_dict(self) -> Entries:
        if self._warned:
            return {}
        changes = self._attributes.changes()
        if self._saved:
            return self._saveable(changes)
        for path in filter(None, changes.changed | changes.unsaved):
            self._warned = True
            warnings.warn(
                f"The class attribute {path} holds state that is not saved, because the class is "
                "shared with the rest of this process. To save it, set it on self in __init__.",
                stacklevel=1,
            )
        return {}

    def load(self, entries: Entries) -> None:
        if self._saved or entries:
            super().load(entries)


class NetworkState(_ViewedState):
    """The plain attributes of a network's layers, such as a counter or the `p` of dropout."""

    def __init__(
        self, name: str, network: nn.Module, given: Given, device: Device, trusted: bool
    ) -> None:
        layers = {join(name, x) if x else name: layer for x, layer in network.named_modules()}
        assigners = {cls: _assigners(cls) for cls in set(map(type, layers.values()))}
        views = {path: _LayerView(x, assigners[type(x)]) for path, x in layers.items()}
        self._views = {path: view for path, view in views.items() if view.names}
        super().__init__(self._views, given, device, trusted)

    def state_dict(self, acts: bool) -> Entries:
        """If the network `acts`, other processes have copies of it, which get only its weights."""
        entries = self._saveable(self._attributes.changes())
        for path in (x for x in entries if acts and "assigned" in entries[x]):
            parent, _, name = path.rpartition(".")
            if parent in self._views and self._views[parent].is_set_from_outside(name):
                warnings.warn(
                    f"{path} was changed in the learner, but actors, evaluation and asyncrl.load "
                    "get only the model's state_dict. If acting reads it, make it a buffer.",
                    stacklevel=1,
                )
        return entries


class _ClassView(kinds.View):
    def fields(self) -> dict[str, object]:
        return {
            name: x
            for name, x in vars(self.holder).items()
            if not name.startswith(("__", "_abc_"))
            and not (isinstance(x, type) or hasattr(type(x), "__get__"))
        }


class _LayerView(kinds.View):
    def __init__(self, layer: nn.Module, assigners: dict[str, set[str]]) -> None:
        """Shows the attributes that the user's methods assign, or the floats of a torch layer."""
        super().__init__(layer)
        self._assigners, self.names = assigners, assigners.keys() - {"training"}
        if type(layer).get_extra_state is not nn.Module.get_extra_state:  # It saves them itself.
            self.names = set()
        elif kinds.home_of(type(layer)) == "torch":
            self.names = {name for name, x in vars(layer).items() if type(x) is float}

    def fields(self) -> dict[str, object]:
        return {name: x for name, x in vars(self.holder).items() if name in self.names}

    def assign(self, name: str, value: object) -> None:
        if name in self.names:  # A stranger's checkpoint could name a method of the layer.
            vars(self.holder)[name] = value

    def is_set_from_outside(self, name: str) -> bool:
        """Whether the constructor is the only method of the layer that assigns the attribute."""
        return self._assigners.get(name) == {"__init__"}


def _assigners(cls: type) -> dict[str, set[str]]:
    """For each attribute, the names of the user's methods whose bytecode assigns it."""
    found: dict[str, set[str]] = {}
    for base in filter(kinds.is_users, cls.__mro__):
        for method_name, member in vars(base).items():
            method = member.fset if isinstance(member, property) else member
            if inspect.isfunction(method):
                for name in _assigned(inspect.unwrap(method).__code__):
                    found.setdefault(name, set()).add(method_name)
    return found


def _assigned(code: types.CodeType) -> Iterator[str]:
    yield from (x.argval for x in dis.get_instructions(code) if x.opname == "STORE_ATTR")
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _assigned(inner)

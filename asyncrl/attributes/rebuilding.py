"""Describes objects as plain values for a checkpoint, and rebuilds them, with no pickle.
`Attributes` uses this for what a user's object, the owner, has made since its constructor ran.

A description is a plain value, or a dict from a form to its parts: `{"tuple": [name, items]}`. An
object that can change is described once, in a table, so that what was shared is shared again.
"""

import enum
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.attributes import generators, kinds
from asyncrl.attributes.arrays import Device
from asyncrl.attributes.kinds import Kind
from asyncrl.attributes.names import Names
from asyncrl.internals import tensor_base

Form = dict[str, list[Any]]


class Unsaveable(Exception):
    """An object cannot be rebuilt exactly. The exception's argument is that object."""


class Describer:
    def __init__(
        self, names: Names, path_of: Callable[[object], str | None], device: Device
    ) -> None:
        """`path_of` gives the path of an object that a new owner will have too, or else None."""
        self.table: list[object] = []
        self.objects: list[Any] = []
        """The objects that the table describes, in its order."""
        self._numbers: dict[int, int] = {}
        self._names, self._path_of = names, path_of
        self._on_cpu = torch.device(device).type == "cpu"

    def describe(self, value: object) -> object:
        """Describe `value`, or raise `Unsaveable` and leave the table as it was."""
        size = len(self.table)
        try:
            return self._describe(value)
        except (Unsaveable, RecursionError) as error:
            for each in self.objects[size:]:
                del self._numbers[id(each)]
            del self.table[size:], self.objects[size:]
            raise error if isinstance(error, Unsaveable) else Unsaveable(value) from None

    def _describe(self, value: object) -> object:
        return value if kinds.is_plain(value) else self._form(value)

    def _form(self, value: Any) -> Form:
        if id(value) in self._numbers:
            return {"made": [self._numbers[id(value)]]}
        if (path := self._path_of(value)) is not None:
            return {"path": [path]}
        if (kind := kinds.kind_of(value)) is Kind.VALUE:
            return self._value(value)
        if kind is Kind.FUNCTION:
            return self._function(value)
        if kind is Kind.TUPLE and kinds.is_pure_python(type(value), (tuple, frozenset)):
            if kinds.fields_of(value):
                raise Unsaveable(value)
            return {"tuple": [self._name(type(value)), self._each(value)]}
        number = self._numbers[id(value)] = len(self.table)
        self.objects.append(value)
        self.table.append(None)
        self.table[number] = self._mutable(value, kind)
        return {"made": [number]}

    def _each(self, values: Iterable[object]) -> list[object]:
        return [self._describe(x) for x in values]

    def _name(self, named: object) -> str:
        if (name := self._names.name_of(named)) is None:
            raise Unsaveable(named)
        return name

    def _value(self, value: object) -> Form:
        cls = type(value)
        if isinstance(value, enum.Enum):
            if type(value).__members__.get(value.name) is value:
                return {"member": [self._name(cls), value.name]}
            return {"call": [self._name(cls), self._each([value.value])]}  # Several flags.
        if type(value) is complex:
            return {"call": [self._name(cls), [value.real, value.imag]]}
        if cls in kinds.REDUCIBLE:
            return {"call": [self._name(cls), self._each(value.__reduce__()[1])]}
        if isinstance(value, torch.dtype):
            return {"torch dtype": [str(value).removeprefix("torch.")]}
        if isinstance(value, np.dtype) and value.kind not in "VT":
            return {"numpy dtype": [value.str]}
        return {"name": [self._name(value)]}

    def _function(self, function: Any) -> Form:
        if type(function) is functools.partial:
            parts = function.func, function.args, dict(function.keywords)
            return {"partial": self._each(parts)}
        if kinds.is_method(function) and self._names.may_bind(owner := function.__self__):
            if getattr(owner, function.__name__, None) != function:
                raise Unsaveable(function)
            return {"method": [self._describe(owner), function.__name__]}
        return {"name": [self._name(function)]}

    def _mutable(self, value: Any, kind: Kind) -> Form:
        cls = type(value)
        if kind is Kind.ARRAY and cls is np.ndarray:
            return self._array(value)
        if kind is Kind.ARRAY and isinstance(value, Tensor):
            return self._tensor(value)
        if kind is Kind.GENERATOR and cls in generators.TYPES:
            return {"generator": [self._name(cls), generators.state_of(value)]}
        if kind is Kind.CONTAINER and kinds.is_pure_python(cls, (defaultdict, *kinds.CONTAINERS)):
            argument: object = value.default_factory if isinstance(value, defaultdict) else None
            argument = value.maxlen if isinstance(value, deque) else argument
            fields = {name: self._describe(x) for name, x in kinds.fields_of(value).items()}
            items = self._each(kinds.items_of(value))
            return {"container": [self._name(cls), self._describe(argument), items, fields]}
        if kind in (Kind.OBJECT, Kind.STATEFUL) and kinds.is_pure_python(cls):
            if hasattr(cls, "__setstate__"):
                return {"state": [self._name(cls), self._describe(value.__getstate__())]}
            fields = {name: self._describe(x) for name, x in kinds.fields_of(value).items()}
            return {"object": [self._name(cls), fields]}
        raise Unsaveable(value)

    def _is_kept(self, base: object) -> bool:
        """Whether the array that a view looks into is saved too."""
        return base is not None and (id(base) in self._numbers or self._path_of(base) is not None)

    def _array(self, array: np.ndarray) -> Form:
        base = array.base
        if isinstance(base, np.ndarray) and base.flags.c_contiguous and self._is_kept(base):
            layout = array.shape, array.dtype.str, array.ctypes.data - base.ctypes.data
            return {"array view": [self._describe(base), *layout, array.strides]}
        return {"array": [array.copy()]}

    def _tensor(self, tensor: Tensor) -> Form:
        base = tensor_base(tensor)
        if self._is_kept(base) and base.is_contiguous() and base.dtype == tensor.dtype:
            offset = tensor.storage_offset() - base.storage_offset()
            return {"tensor view": [self._describe(base), [*tensor.shape], tensor.stride(), offset]}
        flags = tensor.is_cpu and not self._on_cpu, tensor.is_leaf and tensor.requires_grad
        values = tensor.detach().to("cpu", copy=True)
        return {"tensor": [values, *flags, isinstance(tensor, nn.Parameter)]}


class Rebuilder:
    """Rebuilds descriptions. It raises LookupError for a class or path that the new owner lacks."""

    def __init__(
        self, names: Names, at_path: Callable[[str], object], device: Device, table: list[Form]
    ) -> None:
        self._names, self._at_path, self._device, self._table = names, at_path, device, table
        self._made: dict[int, object] = {}

    def rebuild(self, description: object) -> Any:
        if not isinstance(description, dict):
            return description
        match description:
            case {"made": [number]}:
                if number not in self._made:
                    self._made[number] = self._make(self._table[number])
                    self._fill(self._made[number], self._table[number])
                return self._made[number]
            case {"path": [path]}:
                return self._at_path(path)
            case {"name": [name]}:
                return self._names.find(name)
            case {"tuple": [name, items]}:
                base: Any = tuple if issubclass(cls := self._names.find(name), tuple) else frozenset
                return base.__new__(cls, self._each(items))
            case {"member": [name, member]}:
                return self._names.find(name).__members__[member]
            case {"call": [name, arguments]}:
                cls = self._names.find(name)
                if issubclass(cls, (enum.Enum, complex, *kinds.REDUCIBLE)):
                    return cls(*self._each(arguments))
            case {"torch dtype": [name]} if isinstance(vars(torch)[name], torch.dtype):
                return vars(torch)[name]
            case {"numpy dtype": [name]}:
                return np.dtype(name)
            case {"partial": parts}:
                function, arguments, keywords = self._each(parts)
                return functools.partial(function, *arguments, **keywords)
            case {"method": [owner, name]} if self._names.may_bind(self.rebuild(owner)):
                if kinds.is_method(method := getattr(self.rebuild(owner), name)):
                    return method
        raise LookupError(f"{description!r:.80} describes nothing that can be rebuilt")

    def _each(self, descriptions: list[object]) -> list[Any]:
        return [self.rebuild(x) for x in descriptions]

    def _make(self, description: Form) -> object:
        """Containers and objects are made empty, since their contents may refer back to them."""
        match description if len(description) == 1 else None:  # `_fill` must read the same form.
            case {"array": [values]}:
                return values.copy()
            case {"array view": [base, shape, dtype, start, steps]} if np.dtype(dtype).kind != "O":
                return np.ndarray(shape, np.dtype(dtype).str, self.rebuild(base), start, steps)
            case {"tensor": [values, on_host, learns, is_weight]}:
                tensor = values.to("cpu" if on_host else self._device, copy=True)
                return nn.Parameter(tensor, learns) if is_weight else tensor.requires_grad_(learns)
            case {"tensor view": [base, shape, strides, offset]}:
                base = self.rebuild(base)
                with torch.no_grad():
                    return base.as_strided(shape, strides, base.storage_offset() + offset)
            case {"generator": [name, state]}:
                return generators.make(self._names.find(name), state)
            case {"container": [name, argument, _, _]}:
                cls = self._names.find(name)
                base = next(x for x in (defaultdict, *kinds.CONTAINERS) if issubclass(cls, x))
                container = base.__new__(cls)
                if base is deque:
                    deque.__init__(container, (), argument)
                elif base is defaultdict:
                    container.default_factory = self.rebuild(argument)
                return container
            case {"state": [name, _]} | {"object": [name, _]}:
                cls = self._names.find(name)
                return next(x for x in cls.__mro__ if x in kinds.EMPTY_BASES).__new__(cls)
        raise LookupError(f"{description!r:.80} describes nothing that can be rebuilt")

    def _fill(self, made: Any, form: Form) -> None:
        match form:
            case {"state": [_, state]}:
                made.__setstate__(self.rebuild(state))
            case {"container": [_, _, items, _]}:
                kinds.fill(made, self._each(items))
        if parts := form.get("container") or form.get("object"):
            for name, value in parts[-1].items():
                kinds.set_field(made, name, self.rebuild(value))

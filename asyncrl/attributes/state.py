"""Saves and loads the attributes of a user's Learner, callback or env wrapper: the owner.

What the owner's constructor would make again is left out, so a changed setting still takes effect.
Each saved entry has a path from the owner, such as `parts['a'].b`, and some of these keys:

- `assigned` or `deleted`: the attribute at that path has a new value, or has gone.
- `values`, `items` or `generator`: new contents of an array, a container or a random generator.
- `state_dict`: the state of an object that has one, with `settings` if it is an optimiser.
- `table`, at the empty path: the objects made after the constructor, which other entries refer to.
- `data`: a plain value from an earlier format, which waits until the owner has a place for it.
"""

import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from asyncrl.attributes import arrays, generators, kinds, waiting
from asyncrl.attributes.arrays import Device
from asyncrl.attributes.changes import Changes, Entries, Original
from asyncrl.attributes.kinds import Kind
from asyncrl.attributes.names import Names
from asyncrl.attributes.optimizers import load_optimizer, settings_of
from asyncrl.attributes.paths import Paths, with_torch_parts
from asyncrl.attributes.rebuilding import Rebuilder
from asyncrl.errors import ConfigError

_KIND_BY_KEY = {"values": Kind.ARRAY, "generator": Kind.GENERATOR, "items": Kind.CONTAINER}


class Attributes:
    """Loads in place what the constructor made, rebuilds what came later, and refuses the rest."""

    def __init__(
        self,
        owner: object,
        left_out: Collection[str],
        device: Device = "cpu",
        *,
        given: Callable[[], Mapping[str, object]] = dict,
        trusted: bool = False,
    ) -> None:
        """`owner` must be as its constructor left it. The attributes `left_out` are not saved.

        `given` names the objects that are saved elsewhere, which attributes may refer to. The state
        of an owner that is not `trusted` may name only harmless classes and the user's.
        """
        self._owner, self._left_out, self._device = owner, left_out, device
        self._given, self._names = given, Names(owner, trusted)
        self._prefix = "" if type(owner) is SimpleNamespace else f"{type(owner).__name__}."
        """What messages put before a path. A namespace only gathers objects that have names."""
        self._pending: Entries = {}
        self._excused: set[str] = set()
        paths = self._paths()
        self._slots = paths.slots
        self._originals = {
            path: Original(path, value, kind, () if path else left_out)
            for path, (value, kind) in paths.objects.items()
        }

    def changes(self) -> Changes:
        return Changes(self._originals, self._given_by_path, self._names, self._device)

    def networks(self) -> dict[str, nn.Module]:
        """The torch modules that the constructor made, by path."""
        originals = self._originals.items()
        return {path: x.value for path, x in originals if issubclass(type(x.value), nn.Module)}

    def ignore_unsaveable(self) -> None:
        """Never refuse the attributes that cannot be saved now, as each start makes them anew."""
        self._excused |= self.changes().unsaved.keys()

    def state_dict(self, on_unsaved: Callable[[str], None] | None = None) -> dict[str, Entries]:
        """`changed` is what the owner has learned. `constant` has the unchanged arrays and
        generators, since the constructor may have drawn them at random.

        What cannot be saved is refused, unless `on_unsaved` takes the message.
        """
        changes, owner = self.changes(), type(self._owner).__name__
        for path in sorted(changes.unsaved.keys() - self._excused):
            value = changes.unsaved[path]
            what = getattr(value, "__qualname__", "") if callable(value) else ""
            message = (
                f"{owner}.{path} holds {what or f'a {type(value).__name__}'}, which a checkpoint "
                f"cannot rebuild exactly. Give {owner} a state_dict and a load_state_dict that "
                "save it, or keep its state in numbers, arrays and objects of your own classes."
            )
            if not on_unsaved:
                raise ConfigError(message)
            on_unsaved(message)
        return {"changed": self._pending | changes.changed, "constant": changes.constant}

    def reset(self) -> None:
        """Undo what `state_dict` would save, other than in objects with a state of their own."""
        changes, self._pending = self.changes(), {}
        for path, entry in changes.changed.items():
            if entry.keys() & {"assigned", "deleted"}:
                parent, _, name = path.rpartition(".")
                holder = self._originals[parent]
                if name in holder.first_fields:
                    kinds.set_field(holder.value, name, holder.first_fields[name])
                else:
                    kinds.delete_field(holder.value, name)
            if entry.keys() & _KIND_BY_KEY:
                _load_contents(original := self._originals[path], original.first_contents)

    def load(self, changed: Entries, constant: Entries | None = None, by_row: bool = False) -> None:
        """`by_row` is for a vector env's wrappers, which may now have another number of envs.

        An array of another size then stays as it is, and an entry for a missing env is skipped.
        """
        table, self._pending = changed.get("", {}).get("table", []), {}
        known = functools.cache(self._known)
        rebuilder = Rebuilder(self._names, lambda path: known()[path], self._device, table)
        for entries in constant or {}, changed:
            for path, entry in entries.items():
                try:
                    self._load_entry(path, entry, rebuilder, by_row)
                except LookupError as error:
                    self._cannot_load(path, error, by_row)
                if entries is constant and "data" not in entry and path in self._originals:
                    self._originals[path].first_contents = self._originals[path].contents()
        self.load_pending(by_row)

    def load_pending(self, by_row: bool = False) -> None:
        """Load the entries that had no place at `load` into objects that were made since."""
        if not self._pending:
            return
        slots = self._paths().slots
        for path, entry in list(self._pending.items()):
            if "data" not in entry:
                if done := path in slots and kinds.has_state(slots[path].value):
                    self._load_state(path, slots[path].value, entry)
            elif done := path.isidentifier() and path not in slots and path not in self._left_out:
                kinds.set_field(self._owner, path, arrays.copied(entry["data"], self._device))
            else:
                done = waiting.load_data(path, entry["data"], slots, self._device, by_row)
            if done:
                del self._pending[path]

    def _load_entry(
        self, path: str, entry: dict[str, Any], rebuilder: Rebuilder, by_row: bool
    ) -> None:
        original = self._originals.get(path)
        if "state_dict" in entry and original and original.kind is Kind.STATEFUL:
            self._load_state(path, original.value, entry)
        elif entry.keys() & {"data", "state_dict"}:
            self._pending[path] = entry
        for key in entry.keys() & _KIND_BY_KEY:
            if not original or original.kind is not _KIND_BY_KEY[key]:
                self._no_place(path, by_row)
            elif key == "items":
                _load_contents(original, list(rebuilder.rebuild(entry[key])))
            elif not arrays.differ_in_shape(original.value, entry[key]):
                _load_contents(original, entry[key])
            elif not by_row:
                self._slots[path].assign(arrays.copied(entry[key], self._device))
        if entry.keys() & {"assigned", "deleted"}:
            self._load_field(path, entry, rebuilder, by_row)

    def _load_field(
        self, path: str, entry: dict[str, Any], rebuilder: Rebuilder, by_row: bool
    ) -> None:
        parent, _, name = path.rpartition(".")
        holder = self._originals.get(parent)
        has_fields = holder and holder.kind in (Kind.OBJECT, Kind.CONTAINER)
        if not holder or not has_fields or name in holder.left_out:
            self._no_place(path, by_row)
        elif "deleted" in entry:
            kinds.delete_field(holder.value, name)
        else:
            value, before = rebuilder.rebuild(entry["assigned"]), holder.fields().get(name)
            if isinstance(value, Tensor) and isinstance(before, Tensor) and not before.is_cpu:
                value = value.to(before.device)  # A wrapper's device is known only from these.
            if not (by_row and arrays.differ_in_shape(before, value)):
                kinds.set_field(holder.value, name, value)

    def _load_state(self, path: str, value: Any, entry: dict[str, Any]) -> None:
        if "settings" not in entry:
            return value.load_state_dict(entry["state_dict"])
        original = self._originals.get(path)
        first = original.first_contents if original and original.value is value else None
        load_optimizer(value, entry["state_dict"], entry["settings"], first or settings_of(value))

    def _no_place(self, path: str, by_row: bool) -> None:
        if not by_row:
            warnings.warn(
                f"The checkpoint has {self._prefix}{path}, which is left out "
                "because the constructor no longer makes a place for it.",
                stacklevel=1,
            )

    def _cannot_load(self, path: str, error: LookupError, by_row: bool) -> None:
        if by_row and isinstance(error, KeyError):
            return  # It refers to a row that this owner does not have.
        cause = f"there is no {error}" if isinstance(error, KeyError) else error
        raise ConfigError(
            f"{self._prefix}{path} cannot be rebuilt from the checkpoint: {cause}. "
            "Use the code and the settings that saved it."
        ) from None

    def _given_by_path(self) -> dict[str, object]:
        return {f"@{name}": value for name, value in self._given().items()}

    def _known(self) -> dict[str, object]:
        originals = {path: x.value for path, x in self._originals.items()}
        return dict(with_torch_parts(self._given_by_path() | originals))

    def _paths(self) -> Paths:
        given = {id(x): x for _, x in with_torch_parts(self._given_by_path())}
        return Paths(self._owner, self._left_out, given)


def _load_contents(original: Original, contents: Any) -> None:
    if original.kind is Kind.ARRAY:
        arrays.overwrite(original.value, contents)
    elif original.kind is Kind.GENERATOR:
        generators.load(original.value, contents)
    else:
        kinds.fill(original.value, contents)

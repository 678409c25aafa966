"""A Batch that Learners use so that a field is computed only if the loss reads it."""

from collections.abc import Callable, Iterator
from typing import Any

from asyncrl.data import Batch, Nest


class Deferred:
    """Stands for `function(*args)`."""

    def __init__(self, function: Callable[..., Nest], *args: Nest) -> None:
        self.function, self.args = function, args


class LazyBatch(Batch):
    """A value may be `Deferred`. Reading it computes and keeps the result, so no reader sees it."""

    def __getitem__(self, key: str) -> Nest:
        value = super().__getitem__(key)
        if isinstance(value, Deferred):
            value = self[key] = value.function(*value.args)
        return value

    def __iter__(self) -> Iterator[str]:
        """Overriding this makes `dict(batch)` and `{**batch}` go through `__getitem__`."""
        return super().__iter__()

    def get(self, key: str, default: Nest = None) -> Nest:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Nest = None) -> Nest:
        super().setdefault(key, default)
        return self[key]

    def pop(self, key: str, *default: Nest) -> Nest:
        self.get(key)
        return super().pop(key, *default)

    def popitem(self) -> tuple[str, Nest]:
        self.items()
        return super().popitem()

    def items(self) -> Any:
        for key in list(self.keys()):
            self.get(key)
        return super().items()

    def values(self) -> Any:
        self.items()
        return super().values()


def as_stored(batch: Batch) -> dict[str, Nest]:
    """The batch's values, without computing those that are still `Deferred`."""
    return dict(dict.items(batch))

"""A Batch whose fields are made when they are first read."""

from collections.abc import Callable, Iterator
from typing import Any

from asyncrl.data import Batch, Nest


class Deferred:
    """Stands for `function(*args)`."""

    def __init__(self, function: Callable[..., Nest], *args: Any) -> None:
        self.function, self.args = function, args


class LazyBatch(Batch):
    """Its values may be `Deferred`, which no reader ever sees. What nobody reads costs nothing."""

    def __getitem__(self, key: str) -> Nest:
        value = super().__getitem__(key)
        if isinstance(value, Deferred):
            value = self[key] = value.function(*value.args)
        return value

    def __iter__(self) -> Iterator[str]:
        """With one of its own, `dict(batch)` and `{**batch}` go through `__getitem__`."""
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Nest:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Nest:
        super().setdefault(key, default)
        return self[key]

    def pop(self, key: str, *default: Any) -> Nest:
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


def as_stored(batch: Batch) -> dict[str, Any]:
    """Its values, with those that are `Deferred` left so."""
    return dict(dict.items(batch))

"""Builds a user's object so that its `__init__` already has the attributes that we give it."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


def construct(
    cls: type[T], attributes: Mapping[str, object], /, *args: object, **kwargs: object
) -> T:
    """`cls(*args, **kwargs)`, whose `__init__` need not take the attributes or call its base's."""
    made = cls.__new__(cls, *args, **kwargs)
    for name, value in attributes.items():
        # Touching `vars(made)` would make every later read of an attribute slower.
        if not isinstance(getattr(cls, name, None), property):
            object.__setattr__(made, name, value)
    type(made).__init__(made, *args, **kwargs)
    return made

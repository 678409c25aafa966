"""Builds a user's object so that its `__init__` already has the attributes that we give it."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


def construct(
    cls: type[T], attributes: Mapping[str, object], /, *args: object, **kwargs: object
) -> T:
    """`cls(*args, **kwargs)`, whose `__init__` need not take the attributes or call its base's."""
    made = cls.__new__(cls, *args, **kwargs)
    vars(made).update(attributes)
    type(made).__init__(made, *args, **kwargs)
    return made

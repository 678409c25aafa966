"""Modules that mirror a nest, with one for each leaf of a space."""

from collections.abc import Iterable
from typing import Any

from asyncrl.data import Nest, map_nest


def outline(nest: Nest) -> Nest:
    """Its structure alone.

    A module keeps this and a `ModuleList`. A nest of modules is a bare module for a plain space,
    and torch would register, save and send that a second time.
    """
    return map_nest(lambda _: None, nest)


def fill(structure: Nest, values: Iterable[Any]) -> Nest:
    """A nest with that structure, and the values as its leaves."""
    remaining = iter(values)
    return map_nest(lambda _: next(remaining), structure)

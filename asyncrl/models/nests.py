"""Lets a model keep one module for each leaf of a nested space in a flat `ModuleList`.

The model keeps the nest's `outline`, and calls `fill` to arrange the modules as the nest again. If
it kept the nest itself, torch would register and save the module of a plain space a second time.
"""

from collections.abc import Iterable

from asyncrl.data import Nest, map_nest


def outline(nest: Nest) -> Nest:
    """The nest's structure, with None for each leaf."""
    return map_nest(lambda _: None, nest)


def fill(structure: Nest, values: Iterable[object]) -> Nest:
    """A nest with that structure, and the values as its leaves."""
    remaining = iter(values)
    return map_nest(lambda _: next(remaining), structure)

"""Lets Learners and policies switch a model to training or evaluation mode for a while."""

import contextlib
from collections.abc import Iterator

from torch import nn

from asyncrl.compute.precision import Float32Linear

_MODELESS = (
    *(nn.Linear, Float32Linear, nn.Conv2d, nn.ReLU),
    *(nn.Sequential, nn.ModuleList, nn.ParameterList),
)


@contextlib.contextmanager
def in_mode(training: bool, *models: nn.Module) -> Iterator[None]:
    """Put every layer in that mode, and afterwards give each the mode that it had."""
    changed = [layer for x in models for layer in x.modules() if layer.training != training]
    for layer in changed:
        vars(layer)["training"] = training
    try:
        yield
    finally:
        for layer in changed:
            vars(layer)["training"] = not training


@contextlib.contextmanager
def evaluating(model: nn.Module, but: type | tuple[type, ...] = ()) -> Iterator[None]:
    """Evaluation mode, in a form that compiles. Layers of the classes `but` stay as they are."""
    changed = [x for x in model.modules() if _has_modes(x) and x.training]
    changed = [layer for layer in changed if not isinstance(layer, but)]
    for layer in changed:
        layer.training = False
    try:
        yield
    finally:
        for layer in changed:
            layer.training = True


def _has_modes(layer: nn.Module) -> bool:
    """Whether its mode may matter. Each switch costs a compiled step a few microseconds."""
    kind = type(layer)
    return kind not in _MODELESS and not kind.__module__.startswith("asyncrl.models.")

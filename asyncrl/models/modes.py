"""A module's training and evaluation modes, changed for a while."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def in_mode(training: bool, *models: nn.Module) -> Iterator[None]:
    """Afterwards each layer has the mode that it had."""
    changed = [layer for x in models for layer in x.modules() if layer.training != training]
    for layer in changed:
        vars(layer)["training"] = training
    try:
        yield
    finally:
        for layer in changed:
            vars(layer)["training"] = not training

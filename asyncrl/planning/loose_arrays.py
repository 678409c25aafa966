"""Finds a model's random arrays that are not in its `state_dict`, and so differ by process."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from asyncrl.attributes import arrays
from asyncrl.attributes.kinds import home_of
from asyncrl.models.model import ModelSpec
from asyncrl.seeds import keeping_globals, seed_globals


def notes_on_loose_arrays(spec: ModelSpec) -> Iterator[str]:
    """They are not refused, because one that only the loss reads does no harm."""
    is_shipped = home_of(spec.cls) == "asyncrl" and not spec.config.encoder
    if is_shipped or not (first := _loose_arrays(spec, seed=0)):
        return
    for name, array in _loose_arrays(spec, seed=1).items():
        if name in first and not arrays.equal(first[name], array):
            yield (
                f"The model's {name} is random and is not in its state_dict, so the learner, each "
                "actor and asyncrl.load have different ones. If acting reads it, make it a buffer."
            )


def _loose_arrays(spec: ModelSpec, seed: int) -> dict[str, Tensor | np.ndarray]:
    with keeping_globals():
        seed_globals(seed)
        model = spec.build()
    return {
        f"{path}.{name}".removeprefix("."): x
        for path, layer in model.named_modules()
        for name, x in vars(layer).items()
        # Weight norm and the like keep a tensor that they work out from the parameters.
        if isinstance(x, np.ndarray | Tensor) and home_of(type(layer)) != "torch"
    }

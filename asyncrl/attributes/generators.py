"""Saves and restores the Python, numpy and torch random generators in a user's attributes."""

import random
from typing import get_args

import numpy as np
import torch

from asyncrl.data import Nest

Generator = random.Random | np.random.Generator | np.random.RandomState | torch.Generator
TYPES = get_args(Generator)


def state_of(generator: Generator) -> Nest:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, torch.Generator):
        return {"bits": generator.get_state(), "device": str(generator.device)}
    bits = generator.bit_generator
    return {"bits": bits.state, "seed": getattr(bits.seed_seq, "state", None)}


def load(generator: Generator, state: Nest) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, torch.Generator):
        generator.set_state(state["bits"].cpu())
    else:
        generator.bit_generator.state = state["bits"]
        seed = generator.bit_generator.seed_seq
        if state["seed"] and isinstance(seed, np.random.SeedSequence):
            # The count of a seed's children can only be raised by making more.
            seed.spawn(max(state["seed"]["n_children_spawned"] - seed.n_children_spawned, 0))


def make(cls: type, state: Nest) -> Generator:
    """Make a generator of class `cls`, one of `TYPES`, that continues from `state`."""
    if cls is random.Random:
        generator: Generator = random.Random()
    elif cls is torch.Generator:
        generator = torch.Generator(state["device"])
    elif cls is np.random.RandomState:
        generator = np.random.RandomState(_bit_generator(state)())
    else:
        seed = np.random.SeedSequence(**state["seed"]) if state["seed"] else None
        generator = np.random.Generator(_bit_generator(state["bits"])(seed))
    load(generator, state)
    return generator


def _bit_generator(state: Nest) -> type:
    known = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    return known[state["bit_generator"]]

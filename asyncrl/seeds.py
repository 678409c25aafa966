"""Every seed of a run, from its one `seed`."""

import random

import numpy as np
import torch


def derive(seed: int, *path: int | str) -> int:
    """Unrelated seeds for unequal paths, so that runs with neighbouring seeds share no episode."""
    return random.Random(repr((seed, *path))).getrandbits(31)


def seed_globals(seed: int) -> None:
    """The generators that models, and envs that ignore their own, draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)

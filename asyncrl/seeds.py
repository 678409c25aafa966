"""Every seed of a run, from its one `seed`."""

import contextlib
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits


def derive(seed: int, *path: int | str) -> int:
    """Unrelated seeds for unequal paths, so that runs with neighbouring seeds share no episode."""
    return random.Random(repr((seed, *path))).getrandbits(31)


def seed_torch(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` visits every kind of device, which takes as long as a forward pass."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed_all(seed)


def torch_state(device: torch.device) -> torch.Tensor:
    """The state of the device's generator, which changes whenever torch draws from it."""
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def seed_globals(seed: int) -> None:
    """The generators that models, and envs that ignore their own, draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextlib.contextmanager
def keeping_globals() -> Iterator[None]:
    """Inline parts seed the generators and set torch's threads, and an env may change folder."""
    threads, python, numpy = torch.get_num_threads(), random.getstate(), np.random.get_state()
    try:
        # On small matrices, numpy's own threads would only spin.
        with (
            torch.random.fork_rng(devices=[]),
            threadpool_limits(1, "blas"),
            contextlib.chdir(Path.cwd()),
        ):
            yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(python)
        np.random.set_state(numpy)

"""Samplers draw minibatches from replay. These are the base, `Sequences` and `WithDataset`."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from asyncrl.data import Batch
from asyncrl.errors import ConfigError
from asyncrl.replay.buffer import Buffer
from asyncrl.spaces import Spaces


class Sampler:
    """Override `sample`. The attributes are set by the time that your `__init__` runs.

    Keys beside `replay.sampler._target_` are the arguments of that `__init__`. Each policy has one.
    """

    replay: Buffer
    np_random: np.random.Generator
    """Seeded, so that the run repeats."""
    algo: Any
    """The algorithm's settings."""
    spaces: Spaces
    """`observation` and `action`."""
    load_dataset: Callable[[str], Buffer]
    """Reads a Minari dataset of this env into a buffer like `replay`."""
    shape_reward: Callable[[np.ndarray], np.ndarray]
    """Applies `env.reward_scale` and `env.clip_reward`, as has been done to the stored rewards."""
    services: Mapping[str, Any]
    """The handles of the run's Remotes. In `sample`, a call blocks and needs no `await`."""
    beta = 1.0
    """The power of importance weights at this point of the run."""
    _make_env: Callable[[], Any]
    _kept_info: tuple[str, ...] = ()
    _has_custom_loop = False

    @cached_property
    def env(self) -> Any:
        """One of the run's envs, already closed, for methods such as `compute_reward`."""
        return self._make_env()

    def sample(self, size: int) -> Batch:
        """One minibatch of numpy arrays, with the same shapes each time."""
        return self.replay.sample(size, beta=self.beta)


class Sequences(Sampler):
    """`[length, size]` runs of steps, each within one episode. The default for a recurrent model.

    `padding` is true past an episode's end, where `weight` is 0. `last` is the time of each
    transition's last step. `burn_in` has the `obs`, `state` and `padding` of the steps before.
    """

    def __init__(self, length: int = 16, burn_in: int = 8) -> None:
        for name, value, least in ("length", length, 1), ("burn_in", burn_in, 0):
            if not (isinstance(value, int) and least <= value <= 10_000):
                raise ConfigError(
                    f"replay.sampler.{name}={value} must be a whole number from {least} to 10,000."
                )
        self.length, self.burn_in = length, burn_in

    def sample(self, size: int) -> Batch:
        replay, time = self.replay, np.arange(self.length)[:, None]
        drawn, weight = replay.draw(size, beta=self.beta)
        # Each drawn step gets a random offset in a window, which its episode's ends may cut short.
        before, after = replay.extent(drawn)
        offset = self.np_random.integers(self.length, size=size)
        earlier = np.minimum(offset, before)
        count = earlier + np.minimum(self.length - offset, after + 1)
        last = np.minimum(time + self.algo.n_step, count) - 1
        batch = replay.read(replay.shift(drawn, time - earlier), (last - time + 1).clip(1))
        batch.last, batch.padding = last, time >= count
        # A piece is drawn in proportion to its steps, so this makes every step count alike.
        batch.weight = (~batch.padding * weight * self.length / count).astype(np.float32)
        batch.id[batch.padding] = -1
        if self.burn_in:
            offsets = np.arange(-self.burn_in, 0)[:, None] - earlier
            early = replay.read(replay.shift(drawn, offsets), 1)
            batch.burn_in = {key: early[key] for key in ("obs", "state") if key in early}
            batch.burn_in["padding"] = offsets < -before
        return batch


class WithDataset(Sampler):
    """Takes `share` of each minibatch from a Minari dataset (Ball et al. 2023).

    Those rows have the `id` -1. `Batch.join` fills in the fields that a dataset lacks.
    """

    def __init__(self, dataset: str, share: float = 0.5) -> None:
        self.share, size = checked_share(share), self.algo.batch_size
        if 0 < share < 1 and round(size * share) in (0, size):
            raise ConfigError(
                f"replay.sampler.share={share} of algo.batch_size={size} leaves no row for "
                f"{'the dataset' if share <= 0.5 else 'replay'}. Change one of them."
            )
        self.dataset = self.load_dataset(dataset)
        self._warned = False

    def sample(self, size: int) -> Batch:
        count = round(size * self.share)
        if size != self.algo.batch_size:  # A shard's few rows must have the share on average.
            count = int(size * self.share + self.np_random.random())
        if not count:
            return super().sample(size)
        recorded = self.dataset.sample(count)
        recorded.id[:] = -1
        # With no rows from replay, one is still read for its fields.
        live = super().sample(size - count or 1).map(lambda x: x[: size - count])
        if live.get("extras") and not self._warned:
            self._warned = True
            warnings.warn(
                f"A dataset has no extras, so {', '.join(live.extras)} will be 0 in its rows. A "
                "loss that reads them must leave out the rows whose batch.id is -1.",
                stacklevel=1,
            )
        return live.join(recorded)


def checked_share(share: Any) -> float:
    if not (isinstance(share, int | float) and 0 <= share <= 1):
        raise ConfigError(f"replay.sampler.share={share} must be from 0 to 1.")
    return share

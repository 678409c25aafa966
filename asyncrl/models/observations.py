"""Turns raw observations into the floats that a network reads. Every `Model` has a `Preprocessor`
as `model.preprocess`, whose running statistics the Learner updates from each batch."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import Tensor, nn

from asyncrl.data import Nest, leaves, map_nest
from asyncrl.errors import ConfigError, suggest
from asyncrl.models.config import ModelConfig
from asyncrl.models.moments import RunningMoments
from asyncrl.models.nests import fill
from asyncrl.spaces import ACHIEVED, DESIRED, STATE, LeafSpace, SomeKeys, as_nest, choices

CLIP = 10.0
"""Standardised observations are cut off here. A feature's scale falls while it has such values."""
_WIDENING = 0.9
"""The smallest factor on that scale in one update, so that one outlier changes little."""
_WIDEST_RANGE = 1e6
"""Bounds that are further apart say nothing about a feature."""

_IMAGES_PER_UPDATE = 32
_LEAST_DEVIATION = 0.1
"""The least deviation of an image, as a share of its range. A still image is not amplified more."""

_SMALLEST_IMAGE = 36
"""The Nature CNN leaves nothing of an image with a shorter side, so that is read as a vector."""


class Preprocessor(nn.Module):
    """Keeps a nest's structure, and gives each leaf one leading axis of rows.

    Images become `[rows, channels, height, width]` on [0, 1]. They and other Boxes are then
    standardised if asked. Discrete values become one-hot vectors.
    """

    def __init__(self, space: Space[Nest], normalize: bool, groups: tuple[Space, Space]) -> None:
        """`groups` are the actor's space and the critic's."""
        super().__init__()
        spaces = as_nest(space)
        self.parts = nn.ModuleList(_part(leaf, normalize) for _, leaf in leaves(spaces))
        self._ranks = map_nest(lambda leaf: len(leaf.shape), spaces)
        self._actor_keys, self._critic_keys = (
            list(x.spaces) if isinstance(x, SomeKeys) else None for x in groups
        )
        self._has_goals = _has_goals(spaces)

    def forward(self, obs: Nest, critic: bool = False) -> Nest:
        """From a Dict observation, this keeps only the actor's keys, or only the critic's."""
        parts = fill(self._ranks, self.parts)
        keys = self._critic_keys if critic else self._actor_keys
        return map_nest(lambda part, leaf: part(leaf), _only(parts, keys), _only(obs, keys))

    def leading(self, obs: Nest) -> tuple[int, ...]:
        """The axes of `obs` that are not those of one observation."""
        if isinstance(obs, Tensor):
            return obs.shape[: obs.ndim - self._ranks]
        ranks, obs = _only(self._ranks, self._actor_keys), _only(obs, self._actor_keys)
        shapes = map_nest(lambda rank, x: list(x.shape[: x.ndim - rank]), ranks, obs)
        return tuple(next(leaves(shapes))[1])

    def serves_critic(self, obs: Nest) -> bool:
        """Whether `obs` has the critic's keys. A policy may be given the actor's keys alone."""
        return all(key in obs for key in self._critic_keys or ())

    def update(self, obs: Nest, rows: Tensor | None = None) -> None:
        """Take `obs` into the running statistics: all of it, or `rows` of its flattened steps."""
        parts = fill(self._ranks, self.parts)
        # Each goal learns from both, since hindsight puts achieved goals in place of desired ones.
        others = obs | {ACHIEVED: obs[DESIRED], DESIRED: obs[ACHIEVED]} if self._has_goals else obs
        for part, leaf, other in _zipped(parts, obs, others):
            if isinstance(part, _Standardised):
                part.update([leaf] if other is leaf else [leaf, other], rows)
            elif isinstance(part, _Image):
                part.update(leaf, rows)

    def widen(self, obs: Nest) -> None:
        """Lower the scales at which `obs` would be cut off, without counting it in statistics."""
        for part, leaf in _zipped(fill(self._ranks, self.parts), obs):
            if isinstance(part, _Standardised):
                part.widen(leaf)


def groups_of(space: Space[Nest], config: ModelConfig) -> tuple[Space[Nest], Space[Nest]]:
    """The actor's space and the critic's. They are one object if they have the same keys."""
    named = {"actor_keys": config.actor_keys, "critic_keys": config.critic_keys}
    if not (given := [name for name, keys in named.items() if keys]):
        return space, space
    if not isinstance(space, Dict):
        raise ConfigError(f"model.{given[0]} needs a Dict observation, but the env has {space}.")
    for name in given:
        for key in (key for key in named[name] or () if key not in space.spaces):
            raise ConfigError(
                f"model.{name}: the observation has no key {key}. {suggest(key, space.spaces)}"
            )
    private = {STATE}.intersection(config.critic_keys or ())
    if not (keys := config.actor_keys or space.spaces.keys() - private):
        raise ConfigError(f"The policy would see nothing. Set model.actor_keys=[{STATE}].")
    actor = SomeKeys(space, keys)
    same = set(config.critic_keys or keys) == set(keys)
    return actor, actor if same else SomeKeys(space, config.critic_keys or ())


def _zipped(*nests: Nest) -> list[list[Nest]]:
    """A list of the matching leaves of the nests, for each leaf."""
    return [each for _, each in leaves(map_nest(lambda *each: list(each), *nests))]


def _has_goals(spaces: Nest) -> bool:
    """Whether there is an achieved and a desired goal, of one form."""
    if not (isinstance(spaces, dict) and {ACHIEVED, DESIRED} <= spaces.keys()):
        return False
    achieved, desired = (map_nest(lambda x: list(x.shape), spaces[k]) for k in (ACHIEVED, DESIRED))
    return achieved == desired


def _only(nest: Nest, keys: list[str] | None) -> Nest:
    return nest if keys is None else {key: nest[key] for key in keys}


def _part(space: Any, normalize: bool) -> nn.Module:
    if isinstance(space, Discrete | MultiDiscrete):
        return _OneHot(space)
    if image_axes(space):
        return _Image(space, normalize)
    return _Standardised(space) if normalize and isinstance(space, Box) else _Floats(space)


def image_axes(space: LeafSpace) -> tuple[int, ...] | None:
    """For images, the order of axes that ends with height and width. The rest are channels."""
    if not isinstance(space, Box) or not 2 <= len(space.shape) <= 4:
        return None
    if space.dtype != np.uint8 and not (space.low.min() == 0 and space.high.max() in (1, 255)):
        return None
    shape, axes = space.shape, tuple(range(len(space.shape)))
    if len(shape) > 2 and shape[-1] < shape[-3]:  # Channels last, perhaps after a stack of frames.
        axes = (*axes[:-3], axes[-1], axes[-3], axes[-2])
    return axes if min(shape[axes[-1]], shape[axes[-2]]) >= _SMALLEST_IMAGE else None


def has_images(space: Space[Nest]) -> bool:
    return any(image_axes(leaf) for _, leaf in leaves(as_nest(space)))


def shifted(images: Tensor, most: int) -> Tensor:
    """Each preprocessed image moved by up to `most` pixels each way, with its edges repeated."""
    rows, channels, height, width = images.shape
    steps = torch.randint(-most, most + 1, (2, rows, 1), device=images.device)
    ys, xs = (
        (torch.arange(size, device=images.device) + step).clamp_(0, size - 1)
        for size, step in zip((height, width), steps, strict=True)
    )
    lines = ys + height * torch.arange(rows, device=images.device)[:, None]
    pixels = (lines[:, :, None] * width + xs[:, None]).flatten()
    moved = images.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, pixels)
    return moved.view(rows, height, width, channels).permute(0, 3, 1, 2)


class _Image(nn.Module):
    """Normalising takes away each pixel's mean, and scales all pixels alike.

    A still background otherwise swamps what moves, and kills many of the ReLUs.
    """

    offset: Tensor
    scale: Tensor

    def __init__(self, space: Box, normalize: bool) -> None:
        super().__init__()
        *channels, height, width = image_axes(space) or ()
        self._shape, self._size = space.shape, (space.shape[height], space.shape[width])
        self._order = (0, *(axis + 1 for axis in (height, width, *channels)))
        self._white = max(float(space.high.max()), 1.0)
        pixels = (*self._size, math.prod(space.shape[axis] for axis in channels))
        self.moments = RunningMoments(pixels) if normalize else None
        self.register_buffer("offset", torch.zeros(pixels))
        self.register_buffer("scale", torch.tensor(1 / self._white))

    def forward(self, x: Tensor) -> Tensor:
        x = self._channels_last(x).to(torch.float32, copy=True)
        return x.sub_(self.offset).mul_(self.scale).permute(0, 3, 1, 2)

    def update(self, x: Tensor, rows: Tensor | None) -> None:
        if self.moments is not None:
            x = x.reshape(-1, *self._shape)
            rows = torch.arange(len(x), device=x.device) if rows is None else rows
            sample = rows[torch.randperm(len(rows), device=x.device)[:_IMAGES_PER_UPDATE]]
            self.moments.update(self._channels_last(x[sample]))
            self.offset.copy_(self.moments.mean)
            deviation = self.moments.variance.mean().sqrt()
            self.scale.copy_(1 / deviation.clamp_min(_LEAST_DEVIATION * self._white))

    def _channels_last(self, x: Tensor) -> Tensor:
        """Move the channels last in memory while they are bytes. Convolutions are then faster."""
        x = x.reshape(-1, *self._shape).permute(self._order)
        return x.reshape(x.shape[0], *self._size, -1).contiguous()


class _Floats(nn.Module):
    def __init__(self, space: Box) -> None:
        super().__init__()
        self._shape = space.shape

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(-1, *self._shape).float()


class _Standardised(nn.Module):
    """`scale` is one over the deviation, or less where that would cut off values that occur."""

    mean: Tensor
    scale: Tensor
    still_scale: Tensor
    """The scale of a feature that has never varied, which comes from its bounds."""

    def __init__(self, space: Box) -> None:
        super().__init__()
        self._shape = space.shape
        self.moments = RunningMoments(space.shape)
        # Wider values are centred in float64, which keeps small changes on a large offset.
        self._dtype = torch.float32 if np.can_cast(space.dtype, np.float32) else torch.float64
        self.register_buffer("mean", torch.zeros(space.shape, dtype=self._dtype))
        self.register_buffer("scale", torch.ones(space.shape))
        radius = space.high.astype(np.float64) / 2 - space.low.astype(np.float64) / 2
        radius = np.where((radius > 0) & (radius < _WIDEST_RANGE), radius, 1)
        self.register_buffer("still_scale", torch.tensor(1 / radius).float(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype is not self._dtype or x.ndim != len(self._shape) + 1:
            x = x.reshape(-1, *self._shape).to(self._dtype)
        return ((x - self.mean).float() * self.scale).clamp(-CLIP, CLIP)

    def update(self, sources: list[Tensor], rows: Tensor | None) -> None:
        flat = [x.reshape(-1, *self._shape) for x in sources]
        x = torch.cat(flat if rows is None else [x[rows] for x in flat])
        widened = self.scale < 0.999 * self._usual_scale()
        self.moments.update(x)
        self.mean.copy_(self.moments.mean)
        usual = self._usual_scale()
        self.scale.copy_(torch.where(widened, self.scale.minimum(usual), usual))
        self.widen(x)

    def widen(self, x: Tensor) -> None:
        farthest = (x.reshape(-1, *self._shape).to(self._dtype) - self.mean).abs().amax(0)
        self.scale.mul_((CLIP / (farthest * self.scale)).clamp(_WIDENING, 1))

    def _usual_scale(self) -> Tensor:
        # The mean of equal values can differ from them by its rounding.
        still = self.moments.variance <= (1e-14 * self.moments.mean).square()
        return torch.where(still, self.still_scale, self.moments.scale().float())


class _OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        super().__init__()
        counts = choices(space)
        offsets = counts.cumsum() - counts - np.ravel(space.start).astype(np.int64)
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)
        self._size = int(counts.sum())

    def forward(self, x: Tensor) -> Tensor:
        hot = x.reshape(-1, len(self.offsets)).long() + self.offsets
        return hot.new_zeros((hot.shape[0], self._size), dtype=torch.float32).scatter(1, hot, 1.0)

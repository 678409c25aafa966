"""From features to a distribution over actions, and from its samples to the env's actions."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from numpy.typing import DTypeLike
from torch import Tensor, nn

from asyncrl.compute.precision import Float32Linear
from asyncrl.data import Nest, leaves, map_nest
from asyncrl.models.cnns import initialised
from asyncrl.models.distributions import Bernoulli, Categorical, Distribution, Joint, Normal
from asyncrl.models.nests import fill, outline
from asyncrl.spaces import LeafSpace, choices, map_space

# Finite, so that a row with no legal action is uniform and not NaN.
ILLEGAL = -1e9
# A wider Box is as good as unbounded, and scaling to it would only make huge actions.
_WIDEST_SCALED = 1e6


class PolicyHead(nn.Module):
    """The distribution that suits an action space. It starts close to uniform."""

    def __init__(self, features: int, space: Space[Any], log_std: float) -> None:
        super().__init__()
        heads = map_space(lambda leaf: _Head(features, leaf, log_std), space)
        self._outline, self.heads = outline(heads), nn.ModuleList(x for _, x in leaves(heads))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> Distribution:
        parts = fill(self._outline, [head(features, mask) for head in self.heads])
        return Joint(parts) if isinstance(parts, dict | tuple) else parts


class _Head(nn.Module):
    padding: Tensor

    def __init__(self, features: int, space: Any, log_std: float) -> None:
        super().__init__()
        self._shape = space.shape
        kinds = Discrete, MultiDiscrete, MultiBinary, Box
        self._kind = next(kind for kind in kinds if isinstance(space, kind))
        discrete = isinstance(space, Discrete | MultiDiscrete)
        outputs = int(choices(space).sum()) if discrete else math.prod(space.shape)
        self.layer = initialised(Float32Linear(features, outputs), gain=0.01)
        if isinstance(space, Box):
            self.log_std = nn.Parameter(torch.full(space.shape, log_std))
        if isinstance(space, MultiDiscrete):
            # Where each choice's logit is, padded with the index of one more, illegal, logit.
            counts = choices(space)[:, None]
            choice = np.arange(counts.max())
            index = np.where(choice < counts, counts.cumsum(0) - counts + choice, counts.sum())
            index = index.reshape(*space.shape, -1)
            self.register_buffer("padding", torch.from_numpy(index), persistent=False)

    def forward(self, features: Tensor, mask: Tensor | None) -> Distribution:
        out = self.layer(features)
        if mask is not None:
            out = torch.where(mask, out, ILLEGAL)
        if self._kind is Discrete:
            return Categorical(out)
        if self._kind is MultiDiscrete:
            padded = nn.functional.pad(out, (0, 1), value=2 * ILLEGAL)
            return Categorical(padded[..., self.padding], len(self._shape))
        out = out.reshape((*out.shape[:-1], *self._shape))
        if self._kind is MultiBinary:
            return Bernoulli(out, len(self._shape))
        return Normal(out, self.log_std)


class ToEnv(nn.Module):
    """Raw actions into ones that the space contains.

    A bounded Box is scaled from [-1, 1], and every Box is clipped. Choices get their `start`.
    """

    def __init__(self, space: Space[Any]) -> None:
        super().__init__()
        maps = map_space(lambda x: _Bounds(x) if isinstance(x, Box) else _Start(x), space)
        self._outline, self.maps = outline(maps), nn.ModuleList(x for _, x in leaves(maps))

    def forward(self, action: Nest) -> Nest:
        return map_nest(lambda convert, leaf: convert(leaf), fill(self._outline, self.maps), action)

    def inverse(self, action: Nest) -> Nest:
        """The raw form of the env's action, which is numpy's or a tensor."""
        maps = fill(self._outline, self.maps)
        return map_nest(lambda convert, leaf: convert.inverse(leaf), maps, action)

    def boxes(self) -> list[Any]:
        """Each Box's map. Before it clips, it gives `centre + radius * raw`."""
        return [x for x in self.maps if isinstance(x, _Bounds)]


def is_bounded(space: Space[Any]) -> bool:
    """Whether it is a Box that raw actions on [-1, 1] cover."""
    return isinstance(space, Box) and _Bounds(space).bounded


class _Start(nn.Module):
    start: Tensor

    def __init__(self, space: LeafSpace) -> None:
        super().__init__()
        start = np.asarray(getattr(space, "start", 0), np.int64)
        self.register_buffer("start", torch.tensor(start), persistent=False)
        self._shifts, self._dtype = bool(start.any()), _torch_dtype(space.dtype)

    def forward(self, action: Tensor) -> Tensor:
        return (action + self.start if self._shifts else action).to(self._dtype)

    def inverse(self, action: Nest) -> Any:
        if isinstance(action, Tensor):
            return action.long() - self.start
        return np.asarray(action, np.int64) - self.start.numpy(force=True)


class _Bounds(nn.Module):
    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: Box[Any]) -> None:
        super().__init__()
        self._dtype = _torch_dtype(space.dtype)
        limit = float(np.finfo(space.dtype).max) if self._dtype.is_floating_point else 2.0**53
        low, high = (np.clip(x.astype(np.float64), -limit, limit) for x in (space.low, space.high))
        radius = high / 2 - low / 2
        scaled = (radius <= _WIDEST_SCALED) & space.bounded_below & space.bounded_above
        self.bounded = bool(scaled.all())
        values = {
            "low": low,
            "high": high,
            "centre": np.where(scaled, low / 2 + high / 2, np.clip(0, low, high)),
            "radius": np.where(scaled, radius, 1.0),
        }
        for name, value in values.items():
            self.register_buffer(name, torch.tensor(value), persistent=False)

    def forward(self, action: Tensor) -> Tensor:
        action = torch.addcmul(self.centre, action.double(), self.radius).clamp(self.low, self.high)
        return (action if self._dtype.is_floating_point else action.round()).to(self._dtype)

    def inverse(self, action: Nest) -> Any:
        if isinstance(action, Tensor):
            return ((action - self.centre) / self.radius.where(self.radius > 0, 1)).float()
        centre, radius = self.centre.numpy(force=True), self.radius.numpy(force=True)
        return ((action - centre) / np.where(radius > 0, radius, 1)).astype(np.float32)


def _torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype

"""Action distributions. torch's own spend longer on checks than on arithmetic at these sizes."""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from asyncrl.data import Nest, leaves, map_nest

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Distribution(Protocol):
    """`log_prob` and `entropy` give one number per action, summed over its elements."""

    def sample(self) -> Nest: ...

    def mode(self) -> Nest: ...

    def log_prob(self, action: Nest) -> Tensor: ...

    def entropy(self) -> Tensor: ...


class Categorical:
    """Choices counted from 0. `logits` is `[..., choices]`, and an action has `rank` axes."""

    def __init__(self, logits: Tensor, rank: int = 0) -> None:
        self.log_probs = logits.log_softmax(-1)
        self._rank = rank

    def sample(self) -> Tensor:
        # The Gumbel-max trick. The floor keeps log(0) from choosing a masked action.
        noise = torch.empty_like(self.log_probs).exponential_().clamp_min(1e-30)
        return (self.log_probs - noise.log()).argmax(-1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, action: Tensor) -> Tensor:
        if self.log_probs.ndim == 2 and not self._rank:  # The same in fewer operations.
            return -functional.nll_loss(self.log_probs, action, reduction="none")
        return _total(self.log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1), self._rank)

    def entropy(self) -> Tensor:
        return -_total(self.log_probs.exp() * self.log_probs, self._rank + 1)


class Bernoulli:
    def __init__(self, logits: Tensor, rank: int) -> None:
        self.logits, self._rank = logits, rank

    def sample(self) -> Tensor:
        return (torch.rand_like(self.logits) < self.logits.sigmoid()).long()

    def mode(self) -> Tensor:
        return (self.logits > 0).long()

    def log_prob(self, action: Tensor) -> Tensor:
        return -self._cross_entropy(action.float())

    def entropy(self) -> Tensor:
        return self._cross_entropy(self.logits.sigmoid())

    def _cross_entropy(self, p: Tensor) -> Tensor:
        return _total(functional.softplus(self.logits) - p * self.logits, self._rank)


class Normal:
    """Independent Gaussians. `log_std` has the shape of one action."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def sample(self) -> Tensor:
        return (self.mean + torch.randn_like(self.mean) * self.log_std.exp()).detach()

    def mode(self) -> Tensor:
        return self.mean

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) * (-self.log_std).exp()
        return -0.5 * _total(z * z, self.log_std.ndim) - (self.log_std + _HALF_LOG_2PI).sum()

    def entropy(self) -> Tensor:
        leading = self.mean.shape[: self.mean.ndim - self.log_std.ndim]
        return (self.log_std + (0.5 + _HALF_LOG_2PI)).sum().expand(leading)


class Joint:
    """A nest of independent distributions, for Dict and Tuple actions."""

    def __init__(self, parts: Nest) -> None:
        self.parts = parts

    def sample(self) -> Nest:
        return map_nest(lambda part: part.sample(), self.parts)

    def mode(self) -> Nest:
        return map_nest(lambda part: part.mode(), self.parts)

    def log_prob(self, action: Nest) -> Tensor:
        return _add(map_nest(lambda part, x: part.log_prob(x), self.parts, action))

    def entropy(self) -> Tensor:
        return _add(map_nest(lambda part: part.entropy(), self.parts))


def _total(x: Tensor, axes: int) -> Tensor:
    return x.sum(tuple(range(-axes, 0))) if axes else x


def _add(nest: Nest) -> Tensor:
    return torch.stack([x for _, x in leaves(nest)]).sum(0)

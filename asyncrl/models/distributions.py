"""The action distributions of models. torch's own spend longer on checks than on arithmetic."""

import math
from collections.abc import Callable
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

    @property
    def probs(self) -> Tensor:
        return self.log_probs.exp()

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


class EpsilonGreedy(Categorical):
    """The `best` choice of each row, or with a chance of `epsilon` any `legal` one."""

    def __init__(self, best: Tensor, legal: Tensor, epsilon: Tensor) -> None:
        greedy = functional.one_hot(best, legal.shape[-1]).float()
        probs = greedy.lerp(legal / legal.sum(-1, keepdim=True), epsilon[:, None])
        super().__init__(probs.log().clamp_min(torch.finfo(probs.dtype).min))
        self._best = best

    def mode(self) -> Tensor:
        return self._best


class Bernoulli:
    def __init__(self, logits: Tensor, rank: int) -> None:
        self.logits, self._rank = logits, rank

    @property
    def probs(self) -> Tensor:
        return self.logits.sigmoid()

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

    @property
    def stddev(self) -> Tensor:
        return self.log_std.exp().expand_as(self.mean)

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


class TanhNormal:
    """tanh of independent Gaussians. `loc` and `log_std` are each `[rows, *action]`."""

    def __init__(self, loc: Tensor, log_std: Tensor) -> None:
        self.loc, self.log_std = loc, log_std

    @property
    def mean(self) -> Tensor:
        return self._expect(torch.tanh)

    @property
    def stddev(self) -> Tensor:
        mean = self.mean[..., None]
        return self._expect(lambda x: (x.tanh() - mean).square()).sqrt()

    def sample(self) -> Tensor:
        return (self.loc + torch.randn_like(self.loc) * self.log_std.exp()).tanh()

    def mode(self) -> Tensor:
        return self.loc.tanh()

    def log_prob(self, action: Tensor) -> Tensor:
        # In float32, tanh rounds to 1 from about 9 on. Such an action counts as just within.
        x = action.clamp(-1 + 1e-7, 1 - 1e-7).atanh()
        z = (x - self.loc) * (-self.log_std).exp()
        each = -0.5 * z * z - self.log_std - _HALF_LOG_2PI - _log_tanh_slope(x)
        return _total(each.masked_fill(action.abs() > 1 + 1e-5, -torch.inf), self.loc.ndim - 1)

    def entropy(self) -> Tensor:
        each = self.log_std + (0.5 + _HALF_LOG_2PI) + self._expect(_log_tanh_slope)
        return _total(each, self.loc.ndim - 1)

    def _expect(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The mean of `function` under each Gaussian. It has no closed form, so sum over a grid."""
        z = torch.linspace(-6, 6, 193, device=self.loc.device)
        x = self.loc[..., None] + self.log_std.exp()[..., None] * z
        return function(x) @ (-0.5 * z * z).softmax(0)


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


def _log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)^2), which stays finite for large x."""
    return 2 * (math.log(2) - x - functional.softplus(-2 * x))


def _total(x: Tensor, axes: int) -> Tensor:
    return x.sum(tuple(range(-axes, 0))) if axes else x


def _add(nest: Nest) -> Tensor:
    return torch.stack([x for _, x in leaves(nest)]).sum(0)

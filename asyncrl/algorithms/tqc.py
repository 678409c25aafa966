"""Truncated quantile critics (Kuznetsov et al. 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from asyncrl.algorithms.sac import SAC, SquashedGaussian
from asyncrl.data import Batch
from asyncrl.errors import ConfigError
from asyncrl.models import Features
from asyncrl.settings import setting


class QuantileCritics(SquashedGaussian):
    """`critics` give `[critics, rows, quantiles]` of the return."""

    def make_critics(self, inputs: int, outputs: int = 1) -> nn.Module:
        return super().make_critics(inputs, self.algo.quantiles)


C = TypeVar("C", bound="TQC.Config", default="TQC.Config")
M = TypeVar("M", bound=SquashedGaussian, default=QuantileCritics)


class TQC(SAC[C, M]):
    """SAC whose target leaves out the highest quantiles, in place of taking the least critic."""

    @dataclass
    class Config(SAC.Config):
        quantiles: int = setting(25, "Outputs of each critic.", ge=2, le=1000)
        dropped: int = setting(2, "Quantiles that a target leaves out, for each critic.", ge=0)

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.dropped >= self.quantiles:
                raise ConfigError(
                    f"algo.dropped={self.dropped} leaves none of algo.quantiles={self.quantiles}. "
                    "Lower the first or raise the second."
                )

    Model = QuantileCritics

    def critic_loss(self, model: M, batch: Batch, features: Features) -> Tensor:
        """The quantile Huber loss of each quantile against each of the target's."""
        values, count = model.critics(features, batch.action), self.config.quantiles
        with self.bootstrapping(model):
            returns = self.returns(model, batch)
        error = returns[:, None] - values[..., None]  # [critics, rows, quantiles, targets]
        level = (torch.arange(count, device=self.device)[:, None] + 0.5) / count
        near = error.clamp(-1, 1)
        huber = near * (error - near / 2)
        losses = (torch.where(error < 0, 1 - level, level) * huber).mean((0, 2, 3))
        value = values.detach().mean((0, 2))
        gap = (value - returns.mean(1)).abs()
        self.prioritize(batch, gap)
        self.log("q", batch.mean(value))
        self.log("td_error", batch.mean(gap))
        return (losses * batch.get("weight", 1)).mean()

    @torch.no_grad()
    def returns(self, model: M, batch: Batch) -> Tensor:
        """The `[rows, targets]` returns, from the lowest quantiles of all the critics together."""
        config = self.config
        features, action, log_prob = self.next_action(model, batch)
        pooled = self.target(features, action).transpose(0, 1).flatten(1).sort(1).values
        kept = pooled[:, : config.critics * (config.quantiles - config.dropped)]
        soft_value = kept - (self.temperature(model) * log_prob)[:, None]
        return batch.reward[:, None] + batch.discount[:, None] * soft_value

    def policy_value(self, values: Tensor) -> Tensor:
        return values.mean((0, 2))

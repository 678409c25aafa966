"""Group relative policy optimisation (Shao et al. 2024), with the token mean and the wider upper
clip of DAPO (Yu et al. 2025).
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import TypeVar

from asyncrl.data import Batch
from asyncrl.learners import LanguageLearner
from asyncrl.models import LanguageModel
from asyncrl.settings import setting

C = TypeVar("C", bound="GRPO.Config", default="GRPO.Config")
M = TypeVar("M", bound=LanguageModel, default=LanguageModel)


class GRPO(LanguageLearner[C, M]):
    """To add a loss term, extend `objective`."""

    @dataclass
    class Config(LanguageLearner.Config):
        group_size: int = setting(8, "Episodes from one reset seed.", ge=2)
        clip: float = setting(0.2, "How far below 1 the probability ratio may gain.", gt=0)
        clip_high: float = setting(0.28, "How far above 1.", gt=0)
        max_ratio: float = setting(3.0, "Beyond it, a worse episode's token is left alone.", gt=1)
        kl_coef: float = setting(0.0, "Weight of the KL from the pretrained model.", ge=0)
        normalize_advantage: bool = setting(True, "Divide by each group's deviation.")
        overflow_last: bool = setting(True, "Rank episodes that run out of room below the others.")

    def prepare(self, model: M, batch: Batch) -> Batch:
        played = batch.valid.any(-1)  # A Loop may return without a reply.
        reward, full = batch.reward, batch.out_of_room
        if self.config.overflow_last:
            reward = moved_below(reward, low=played & full, rest=played & ~batch.failed)
        lowest = reward.where(played, torch.inf).amin(1, keepdim=True)
        # From the lowest, so that equal rewards give exactly 0. A time-out or a crash never pays.
        reward = (reward - lowest).where(played & (full | ~batch.failed), 0)
        count = played.sum(1, keepdim=True).clamp_min(1)
        advantage = (reward - reward.sum(1, keepdim=True) / count) * played
        deviation = (advantage.square().sum(1, keepdim=True) / count).sqrt()
        if self.config.normalize_advantage:
            advantage = advantage / (deviation + 1e-4)
        batch.advantage = advantage
        self.log("equal_groups", (deviation == 0).float())
        return batch

    def loss(self, model: M, batch: Batch) -> Tensor:
        return self.objective(model, model.log_probs(batch), batch)

    def objective(self, model: M, log_prob: Tensor, batch: Batch) -> Tensor:
        """The loss, given each token's log-probability under the weights of now."""
        config, advantage, weight = self.config, batch.advantage[:, None], batch.weight[:, None]
        # `batch.log_prob` is the sampler's, from weights that are up to `max_lag` batches old.
        log_ratio = log_prob - batch.log_prob
        ratio = log_ratio.clamp_max(20).exp()
        bounded = torch.where(
            advantage > 0,
            ratio.clamp_max(1 + config.clip_high),
            ratio.clamp(1 - config.clip, config.max_ratio),
        )
        loss = -batch.mean(weight * bounded * advantage)
        self.log("log_prob_gap", batch.mean(log_ratio.abs()))
        self.log("clip_fraction", batch.mean(((bounded != ratio) & (advantage != 0)).float()))
        self.log("entropy", -batch.mean(batch.log_prob))
        if config.kl_coef:
            gap = (model.pretrained_log_probs(batch) - log_prob).clamp_max(20)
            kl = gap.expm1() - gap
            self.log("kl", batch.mean(kl))
            loss = loss + config.kl_coef * batch.mean(weight * kl)
        return loss


def moved_below(reward: Tensor, *, low: Tensor, rest: Tensor) -> Tensor:
    """Lower each group's `low` rewards together, until they are below the `rest` by its range.

    If the rest are all equal, the gap is 1. If there is no rest, nothing changes.
    """
    worst = reward.where(rest, torch.inf).amin(1, keepdim=True)
    spread = reward.where(rest, -torch.inf).amax(1, keepdim=True) - worst
    ceiling = worst - spread.where(spread > 0, 1)
    excess = reward.where(low, -torch.inf).amax(1, keepdim=True) - ceiling
    return reward - excess.clamp_min(0) * low

"""Proximal policy optimisation (Schulman et al. 2017)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import mse_loss
from typing_extensions import TypeVar

from asyncrl.data import Batch
from asyncrl.learners import OnPolicyLearner, gae
from asyncrl.models import ActorCritic, Model
from asyncrl.settings import setting

C = TypeVar("C", bound="PPO.Config", default="PPO.Config")
M = TypeVar("M", bound=Model, default=ActorCritic)


class PPO(OnPolicyLearner[C, M]):
    """To add a loss term, extend `objective`. To add a head, set `Model` to a subclass."""

    @dataclass
    class Config(OnPolicyLearner.Config):
        lr: float = setting(1e-3, "Learning rate.", ge=0)
        batch_size: int = setting(1024, "Env steps per batch.", ge=1)
        epochs: int = setting(10, "Passes over each batch.", ge=1, le=10_000)
        gae_lambda: float = setting(0.95, "0 for one-step returns, 1 for whole ones.", ge=0, le=1)
        clip: float = setting(0.2, "The probability ratio is clipped this far from 1.", gt=0)
        clip_schedule: Literal["constant", "linear"] = setting("constant", "As `lr_schedule`.")
        value_coef: float = setting(0.5, "Weight of the value's squared error.", ge=0)
        entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", ge=0)
        normalize_advantage: bool = setting(True, "Standardise advantages over each batch.")

    Model = ActorCritic

    def prepare(self, model: M, batch: Batch) -> Batch:
        # The values are the learner's own, so they do not lag behind with the actors' weights.
        value, next_value = self.values(model, batch)
        advantage = gae(
            reward=batch.reward,
            value=value,
            next_value=next_value,
            terminated=batch.terminated,
            truncated=batch.truncated,
            gamma=self.config.gamma,
            lam=self.config.gae_lambda,
        )
        batch.returns = advantage + value
        left, whole = (batch.mean((x - batch.mean(x)) ** 2) for x in (advantage, batch.returns))
        self.log("explained_variance", 1 - left / (whole + 1e-8))
        normalize = self.config.normalize_advantage
        batch.advantage = batch.standardize(advantage) if normalize else advantage
        return batch

    def loss(self, model: M, batch: Batch) -> Tensor:
        return self.objective(model(batch), batch)

    def objective(self, outputs: Batch, batch: Batch) -> Tensor:
        """The loss, given the model's outputs for a minibatch."""
        # A tensor, because a bound that is a changing float would need a new graph each time.
        clip = torch.ones((), device=self.device) * self.config.clip
        clip = clip * self.schedule(self.config.clip_schedule)
        # `batch.log_prob` is the actor's, from the weights that chose the action.
        log_ratio = outputs.policy.log_prob(batch.action) - batch.log_prob
        ratio = log_ratio.exp()
        gain = ratio * batch.advantage
        # min(gain, cap) in the paper. Where the cap is the lesser, it has no gradient.
        cap = ratio.detach().clamp(1 - clip, 1 + clip) * batch.advantage
        clipped = gain > cap
        policy_loss = -batch.mean(torch.where(clipped, cap, gain))
        value_loss = batch.mean(mse_loss(outputs.value, batch.returns, reduction="none"))
        entropy = batch.mean(outputs.policy.entropy())

        self.log("policy_loss", policy_loss)
        self.log("value_loss", value_loss)
        self.log("entropy", entropy)
        self.log("approx_kl", batch.mean(log_ratio.detach().expm1() - log_ratio.detach()))
        self.log("clip_fraction", batch.mean(clipped.float()))
        loss = policy_loss + self.config.value_coef * value_loss
        return loss - self.config.entropy_coef * entropy if self.config.entropy_coef else loss

"""IMPALA (Espeholt et al. 2018): actor-critic with V-trace, which corrects for policy lag."""

from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import TypeVar

from asyncrl.data import Batch
from asyncrl.learners import OnPolicyLearner, vtrace
from asyncrl.models import ActorCritic, Model
from asyncrl.settings import setting

C = TypeVar("C", bound="IMPALA.Config", default="IMPALA.Config")
M = TypeVar("M", bound=Model, default=ActorCritic)


class IMPALA(OnPolicyLearner[C, M]):
    """To add a loss term, extend `objective`. To add a head, set `Model` to a subclass."""

    @dataclass
    class Config(OnPolicyLearner.Config):
        lr: float = setting(1e-3, "Learning rate.", ge=0)
        batch_size: int = setting(256, "Env steps per batch.", ge=1)
        rollout: int = setting(16, "Steps of one env in a fragment.", ge=1)
        max_lag: int = setting(4, "Batches between an action and its training, at most.", ge=0)
        trace_lambda: float = setting(1.0, "0 for one-step returns, 1 for whole ones.", ge=0, le=1)
        max_rho: float = setting(1.0, "Cap on the probability ratio in each step's error.", gt=0)
        max_c: float = setting(1.0, "Cap on the probability ratio in the trace.", gt=0)
        value_coef: float = setting(0.5, "Weight of the value's squared error.", ge=0)
        entropy_coef: float = setting(0.01, "Weight of the entropy bonus.", ge=0)
        normalize_advantage: bool = setting(True, "Standardise advantages over each minibatch.")

    Model = ActorCritic
    sequences = True

    def prepare(self, model: M, batch: Batch) -> Batch:
        # Here, because their number varies, and a compiled step needs fixed shapes.
        batch.final_value = self.final_values(model, batch)
        return batch

    def loss(self, model: M, batch: Batch) -> Tensor:
        outputs = model(batch)
        batch.next_value = self.next_values(model, batch, outputs.value)
        return self.objective(outputs, batch)

    def objective(self, outputs: Batch, batch: Batch) -> Tensor:
        """The loss, given the model's outputs for a `[time, batch]` minibatch."""
        log_ratio = outputs.policy.log_prob(batch.action) - batch.log_prob
        with torch.no_grad():
            returns, advantage = vtrace(
                ratio=log_ratio.exp(),
                reward=batch.reward,
                value=outputs.value,
                next_value=batch.next_value,
                terminated=batch.terminated,
                truncated=batch.truncated,
                gamma=self.config.gamma,
                lam=self.config.trace_lambda,
                max_rho=self.config.max_rho,
                max_c=self.config.max_c,
            )
            if self.config.normalize_advantage:
                advantage = batch.standardize(advantage)
        policy_loss = -batch.mean(self.policy_gain(log_ratio, advantage))
        value_loss = batch.mean((outputs.value - returns).square())
        entropy = batch.mean(outputs.policy.entropy())

        self.log("policy_loss", policy_loss)
        self.log("value_loss", value_loss)
        self.log("entropy", entropy)
        self.log("approx_kl", batch.mean(log_ratio.detach().expm1() - log_ratio.detach()))
        return (
            policy_loss + self.config.value_coef * value_loss - self.config.entropy_coef * entropy
        )

    def policy_gain(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """What the policy maximises at each step. `log_ratio` has the gradient of `log_prob`."""
        return log_ratio.detach().exp().clamp_max(self.config.max_rho) * advantage * log_ratio

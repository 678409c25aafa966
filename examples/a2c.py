"""A new algorithm in one file: advantage actor-critic (Mnih et al. 2016).

asyncrl train algo=a2c.A2C env.id=CartPole-v1 stop.steps=200_000
"""

from dataclasses import dataclass

import torch

import asyncrl


class A2C(asyncrl.OnPolicyLearner):
    @dataclass
    class Config(asyncrl.OnPolicyLearner.Config):
        lr: float = 2e-3
        rollout: int = 16
        batch_size: int = 256
        max_lag: int = 0  # The loss has no correction for actions from older weights.
        entropy_coef: float = asyncrl.setting(0.001, "Weight of the entropy bonus.", ge=0)

    def prepare(self, model: asyncrl.ActorCritic, batch: asyncrl.Batch) -> asyncrl.Batch:
        value, next_value = self.values(model, batch)
        batch.advantage = asyncrl.gae(
            reward=batch.reward,
            value=value,
            next_value=next_value,
            terminated=batch.terminated,
            truncated=batch.truncated,
            gamma=self.config.gamma,
            lam=1.0,
        )
        batch.returns = batch.advantage + value
        return batch

    def loss(self, model: asyncrl.ActorCritic, batch: asyncrl.Batch) -> torch.Tensor:
        outputs = model(batch)
        policy_loss = -batch.mean(outputs.policy.log_prob(batch.action) * batch.advantage)
        value_loss = batch.mean((outputs.value - batch.returns).square())
        entropy = batch.mean(outputs.policy.entropy())
        self.log("entropy", entropy)
        return policy_loss + 0.5 * value_loss - self.config.entropy_coef * entropy

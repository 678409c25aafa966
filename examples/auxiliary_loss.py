"""PPO with one more head and loss term, whose targets come from the Loop.

asyncrl train env=cartpole algo=auxiliary_loss.AuxiliaryPPO loop=auxiliary_loss.SpinLoop
"""

from dataclasses import dataclass
from typing import Any

import torch

import asyncrl


class SpinLoop(asyncrl.Loop):
    """Labels each step with how fast the pole turns after it."""

    async def run_episode(self) -> None:
        step = await self.reset()
        while not step.done:
            action = await self.agent.act(step)
            step = await self.step(action)
            await self.agent.observe(action, step, extras={"spin": step.obs[3]})


class SpinModel(asyncrl.ActorCritic):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.spin_head = torch.nn.Linear(self.feature_size, 1)

    def forward(self, inputs: asyncrl.Batch) -> asyncrl.Batch:
        outputs = super().forward(inputs)
        outputs.spin = self.spin_head(outputs.features).squeeze(-1)
        return outputs


class AuxiliaryPPO(asyncrl.PPO):
    @dataclass
    class Config(asyncrl.PPO.Config):
        spin_coef: float = asyncrl.setting(0.1, "Weight of the auxiliary loss.", ge=0)

    Model = SpinModel

    def objective(self, outputs: asyncrl.Batch, batch: asyncrl.Batch) -> torch.Tensor:
        spin_loss = batch.mean((outputs.spin - batch.extras["spin"]).square())
        self.log("spin_loss", spin_loss)
        return super().objective(outputs, batch) + self.config.spin_coef * spin_loss

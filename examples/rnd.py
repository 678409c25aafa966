r"""Random network distillation (Burda et al. 2019): a bonus for observations that are new.

asyncrl train env.id=MountainCar-v0 algo=rnd.RND stop.steps=300_000
"""

import torch

import asyncrl


class Predictor(asyncrl.Auxiliary):
    """It learns the output of a fixed random network, so it errs where it has seen little."""

    def __init__(self, model):
        super().__init__()
        self.target = model.make_encoder().requires_grad_(False)
        size = self.target.size
        self.network = torch.nn.Sequential(model.make_encoder(), torch.nn.Linear(size, size))
        self.register_buffer("usual", torch.tensor(1.0))

    def error(self, model, batch):
        obs = model.preprocess(batch.next_obs)
        return (self.network(obs) - self.target(obs)).square().mean(1)

    def loss(self, model, batch):
        loss = batch.mean(self.error(model, batch))
        self.usual.lerp_(loss.detach(), 0.05)
        return loss


class RND(asyncrl.PPO):
    class Config(asyncrl.PPO.Config):
        curiosity: float = asyncrl.setting(0.5, "The bonus of a step of usual novelty.", ge=0)

    def make_auxiliaries(self, model):
        return {"predictor": Predictor(model)}

    def reward_bonus(self, model, batch):
        predictor = self.auxiliaries["predictor"]
        return self.config.curiosity * (predictor.error(model, batch) / predictor.usual).sqrt()

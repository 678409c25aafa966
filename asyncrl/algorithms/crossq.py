"""CrossQ (Bhatt et al. 2024): SAC with batch normalisation in place of a target network."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from asyncrl.algorithms.sac import SAC, SquashedGaussian
from asyncrl.data import Batch
from asyncrl.errors import ConfigError
from asyncrl.models import Ensemble, Features, Float32Linear
from asyncrl.settings import setting

_MOMENTUM, _EPSILON = 0.01, 1e-3


class BatchRenorm(nn.Module):
    """Batch norm that, after `warm_up` steps, gives what its running statistics would.

    Gradients still pass through the statistics of the batch (Ioffe 2017).
    """

    mean: Tensor
    variance: Tensor
    steps: Tensor

    def __init__(self, size: int, warm_up: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("steps", torch.tensor(0))
        self._warm_up = warm_up

    def forward(self, x: Tensor) -> Tensor:
        running = (self.variance + _EPSILON).rsqrt()
        if not self.training:
            return (x - self.mean) * (running * self.weight) + self.bias
        mean = x.mean(0)
        variance = (x - mean).square().mean(0)
        scale = (variance + _EPSILON).rsqrt()
        with torch.no_grad():
            warm = self.steps >= self._warm_up
            stretch = torch.where(warm, (running / scale).clamp(1 / 3, 3), 1)
            shift = torch.where(warm, ((mean - self.mean) * running).clamp(-5, 5), 0)
            self.mean.lerp_(mean, _MOMENTUM)
            self.variance.lerp_(variance, _MOMENTUM)
            self.steps.add_(1)
        return (x - mean) * (scale * stretch * self.weight) + (shift * self.weight + self.bias)


def refuse_memory(name: str, model: SquashedGaussian) -> None:
    if model.config.recurrent:
        raise ConfigError(
            f"{name} needs model.recurrent=false, because the padding of sequences would skew "
            "its batch norm. For memory, use algo=sac."
        )


def refuse_other_critics(name: str, config: SAC.Config) -> None:
    if config.critic_layer_norm or config.critic_dropout:
        raise ConfigError(
            f"{name}'s critics have batch norm. Remove algo.critic_layer_norm and "
            "algo.critic_dropout, or use algo=sac."
        )


def both_ends(
    model: SquashedGaussian, batch: Batch, next_action: Tensor
) -> tuple[Features, Tensor]:
    """The features and actions of the steps, followed by those of the next steps.

    When they are in one pass, batch norm gives both ends of a transition the same statistics.
    """
    both = Batch(obs=batch.obs, action=batch.action.reshape(next_action.shape))
    both = both.join({"obs": batch.next_obs, "action": next_action})
    return model.features(both.obs, augment=True), both.action


class NormalisedCritics(SquashedGaussian):
    def make_critics(self, inputs: int, outputs: int = 1) -> nn.Module:
        refuse_memory("crossq", self)
        algo, widths = self.algo, [inputs, *(self.algo.critic_hidden or self.config.hidden)]
        activation = nn.ReLU if self.config.activation == "relu" else nn.Tanh

        def critic() -> nn.Module:
            layers: list[nn.Module] = [BatchRenorm(inputs, algo.renorm_after)]
            for before, after in itertools.pairwise(widths):
                layers += [nn.Linear(before, after), activation()]
                layers += [BatchRenorm(after, algo.renorm_after)]
            return nn.Sequential(*layers, Float32Linear(widths[-1], outputs))

        return Ensemble(critic() for _ in range(algo.critics))


C = TypeVar("C", bound="CrossQ.Config", default="CrossQ.Config")
M = TypeVar("M", bound=SquashedGaussian, default=NormalisedCritics)


class CrossQ(SAC[C, M]):
    @dataclass
    class Config(SAC.Config):
        lr: float = setting(1e-3, "Learning rate.", ge=0)
        momentum: float = setting(0.5, "The first beta of Adam.", ge=0, le=0.9999)
        policy_delay: int = setting(3, "Steps of the critics for each of the actor.", ge=1)
        renorm_after: int = setting(100_000, "Optimiser steps of plain batch norm.", ge=0)

        def __post_init__(self) -> None:
            super().__post_init__()
            refuse_other_critics("crossq", self)

    Model = NormalisedCritics

    def target_of(self, model: M) -> None:
        return None

    def critic_loss(self, model: M, batch: Batch, features: Features) -> Tensor:
        with self.bootstrapping(model):
            action, log_prob = model.sample(model.features(batch.next_obs, augment=True))
        value, next_value = model.critics(*both_ends(model, batch, action)).chunk(2, 1)
        soft_value = next_value.detach().amin(0) - self.temperature(model) * log_prob
        return self.regress(batch, value, batch.reward + batch.discount * soft_value)

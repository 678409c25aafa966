"""XQC (Palenicek et al. 2025): SAC with a critic that is well conditioned, and so learns fast.

It has batch norm, weights of unit norm, a categorical value, scaled rewards and a target network.
FlashSAC (2026) has the same recipe, and the scale of rewards here follows its bound on returns.
"""

import itertools
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import TypeVar

from asyncrl.algorithms.crossq import both_ends, refuse_memory, refuse_other_critics
from asyncrl.algorithms.sac import SAC, SquashedGaussian
from asyncrl.data import Batch
from asyncrl.models import Ensemble, Features, Float32Linear
from asyncrl.settings import setting

_MOMENTUM = 0.01
_MOST_BEYOND, _PATIENCE = 0.2, 100


class NormalisedLinear(nn.Module):
    """A linear layer and a batch norm. Only the direction of each unit's weights matters."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.norm = nn.BatchNorm1d(outputs, momentum=_MOMENTUM)
        self.project()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x))

    @torch.no_grad()
    def project(self) -> None:
        """Weights that grew would turn ever more slowly, as if the learning rate fell."""
        if self.linear.weight.requires_grad:
            self.linear.weight.copy_(functional.normalize(self.linear.weight, dim=1))


class LargestReturn(nn.Module):
    """Takes the place of `model.returns`, and keeps only the largest magnitude that it is given."""

    count: Tensor
    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("largest", torch.tensor(0.0))

    def update(self, returns: Tensor) -> None:
        self.largest.copy_(self.largest.maximum(returns.abs().max()))
        self.count.add_(len(returns))


class CategoricalCritics(SquashedGaussian):
    """`critics` give `[critics, rows, atoms]` logits, of a return that is one of `atoms`."""

    atoms: Tensor
    returns: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        limit = self.algo.value_limit
        atoms = torch.linspace(-limit, limit, self.algo.atoms)
        self.register_buffer("atoms", atoms)
        self.returns = LargestReturn()
        layers = cast(Iterable[nn.Linear], self.actor.layers)
        self.actor.layers = nn.ModuleList(
            NormalisedLinear(layer.in_features, layer.out_features) for layer in layers
        )

    def make_critics(self, inputs: int, outputs: int = 1) -> nn.Module:
        refuse_memory("xqc", self)
        widths = [inputs, *(self.algo.critic_hidden or self.config.hidden)]
        activation = nn.ReLU if self.config.activation == "relu" else nn.Tanh

        def critic() -> nn.Module:
            first = nn.BatchNorm1d(inputs, momentum=_MOMENTUM)
            # The next norm cancels this bias, so Adam would only follow errors of rounding.
            first.bias.requires_grad_(False)
            layers: list[nn.Module] = [first]
            for before, after in itertools.pairwise(widths):
                layers += [NormalisedLinear(before, after), activation()]
            return nn.Sequential(*layers, Float32Linear(widths[-1], self.algo.atoms))

        return Ensemble(critic() for _ in range(self.algo.critics))

    @property
    def reward_scale(self) -> Tensor:
        """It puts the largest return so far at `algo.return_share` of the last atom."""
        known = (self.returns.count > 0) & (self.returns.largest > 0)
        return torch.where(known, self.algo.return_share * self.atoms[-1] / self.returns.largest, 1)

    def expected(self, logits: Tensor) -> Tensor:
        return (logits.softmax(-1) * self.atoms).sum(-1)

    def value(self, inputs: Batch) -> Tensor:
        features = self.features(inputs.obs)
        return self.expected(self.critics(features, self.actor(features)[0].tanh())).mean(0)


def project(returns: Tensor, chances: Tensor, atoms: Tensor) -> Tensor:
    """Share the chance of each of `[rows, n]` returns between the two atoms beside it.

    The mean stays as it was, unless a return is beyond the atoms (Bellemare et al. 2017).
    """
    places = (returns.clamp(atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])
    numbers = torch.arange(len(atoms), device=atoms.device)
    shares = (1 - (places[:, :, None] - numbers).abs()).relu()
    return (shares * chances[:, :, None]).sum(1)


C = TypeVar("C", bound="XQC.Config", default="XQC.Config")
M = TypeVar("M", bound=CategoricalCritics, default=CategoricalCritics)


class XQC(SAC[C, M]):
    @dataclass
    class Config(SAC.Config):
        batch_size: int = setting(256, "Transitions per optimiser step.", ge=2)
        policy_delay: int = setting(3, "Steps of the critics for each of the actor.", ge=1)
        temperature: float = setting(0.01, "The starting weight of entropy.", ge=0)
        target_entropy: float | None = setting(None, "null is -0.5 for each element of an action.")
        normalize_reward: bool = setting(True, "Scale rewards so that returns fit the atoms.")
        atoms: int = setting(101, "Values that a critic chooses among.", ge=2, le=1000)
        value_limit: float = setting(5.0, "The atoms reach from minus this to this.", gt=0)
        return_share: float = setting(
            0.7, "The largest return is scaled to this share of `value_limit`.", gt=0, le=1
        )

        def __post_init__(self) -> None:
            super().__post_init__()
            refuse_other_critics("xqc", self)

    Model = CategoricalCritics
    entropy_per_action: ClassVar[float] = -0.5
    _updates_beyond = 0

    def update(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Train, and warn if much of the targets' chance stays beyond the last atoms."""
        metrics = super().update(*args, **kwargs)
        shares = [share for name, share in metrics.items() if name.endswith("beyond_atoms")]
        is_beyond = max(shares, default=0) > _MOST_BEYOND
        self._updates_beyond = self._updates_beyond + 1 if is_beyond else 0
        if self._updates_beyond == _PATIENCE:
            warnings.warn(
                f"{max(shares):.0%} of xqc's targets are beyond its last atoms, so its values are "
                "cut off. Raise algo.value_limit if algo.normalize_reward is false, and otherwise "
                "lower algo.return_share.",
                stacklevel=2,
            )
        return metrics

    def measure_rewards(self, model: M, steps: Batch) -> None:
        """Values look past a time limit, so the returns that must fit the atoms do too."""
        super().measure_rewards(model, Batch(steps, truncated=torch.zeros_like(steps.truncated)))

    def prepare(self, model: M, batch: Batch) -> Batch:
        """The target's weights trail, so the critics' running statistics would not suit them."""
        self.target.train()
        return batch

    def critic_loss(self, model: M, batch: Batch, features: Features) -> Tensor:
        """The cross-entropy with the distribution of the lowest target critic, a step later."""
        with self.bootstrapping(model):
            next_action, log_prob = model.sample(model.features(batch.next_obs, augment=True))
        features, actions = both_ends(model, batch, next_action)
        logits = model.critics(features, actions).chunk(2, 1)[0]
        with torch.no_grad():
            ahead = self.target(features, actions).chunk(2, 1)[1]
            lowest = model.expected(ahead).argmin(0)
            chances = ahead.take_along_dim(lowest[None, :, None], 0)[0].softmax(1)
            soft_values = model.atoms - (self.temperature(model) * log_prob)[:, None]
            returns = batch.reward[:, None] + batch.discount[:, None] * soft_values
            wanted = project(returns, chances, model.atoms)
            values = model.expected(logits)
            error = (values - (chances * returns).sum(1)).abs().mean(0)
        self.prioritize(batch, error)
        self.log("q", values.mean())
        self.log("td_error", error.mean())
        self.log("beyond_atoms", (chances * (returns.abs() > model.atoms[-1])).sum(1).mean())
        losses = -(wanted * logits.log_softmax(2)).sum(2)
        return (losses * batch.get("weight", 1)).mean()

    def policy_value(self, values: Tensor) -> Tensor:
        assert self.module_id
        return self.modules[self.module_id].expected(values).amin(0)

    def after_step(self, model: M) -> None:
        for layer in model.modules():
            if isinstance(layer, NormalisedLinear):
                layer.project()

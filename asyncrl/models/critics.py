"""Ensembles of action-value networks."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asyncrl.data import Nest
from asyncrl.models.modes import evaluating


class Views(NamedTuple):
    """The features of an observation whose actor and critics see different keys."""

    critic: Tensor
    actor: Nest
    """The preprocessed observation, which the actor reads with an encoder of its own."""

    def detach(self) -> "Views":
        return Views(self.critic.detach(), self.actor)


Features = Tensor | Views


class Ensemble(nn.ModuleList):
    """Critics of any design. Each maps `[rows, features + actions]` to `[rows, outputs]`."""

    def forward(
        self,
        features: Features,
        action: Tensor,
        members: Tensor | slice | None = None,
        frozen: bool = False,
    ) -> Tensor:
        """The `[members, rows]` values, with a last axis if each critic has several outputs.

        If `frozen`, gradients reach the inputs and not these weights, and only dropout is in
        training mode, so that batch norm neither uses nor learns the statistics of these rows.
        """
        x, critics = _joined(features, action), list(self)
        critics = critics[members] if isinstance(members, slice) else critics
        values = torch.stack([_call_frozen(each, x) if frozen else each(x) for each in critics])
        values = values.squeeze(2) if values.ndim == 3 else values
        return (values[members] if isinstance(members, Tensor) else values).float()


def _call_frozen(critic: nn.Module, x: Tensor) -> Tensor:
    weights = {name: weight.detach() for name, weight in critic.named_parameters()}
    with evaluating(critic, but=nn.Dropout):
        return torch.func.functional_call(critic, weights, (x,))


def _joined(features: Features, action: Tensor) -> Tensor:
    x = features.critic if isinstance(features, Views) else features
    return torch.cat([x, action.reshape(x.shape[0], -1)], 1)


class Critics(nn.Module):
    """An `Ensemble` of plain MLPs. Each layer of them all is one batched matrix product."""

    def __init__(self, count: int, widths: list[int], activation: str) -> None:
        super().__init__()
        self.count, self._activation, self._outputs = count, activation, widths[-1]
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in itertools.pairwise(widths):
            bound = before**-0.5  # As nn.Linear starts.
            self.weights.append(torch.empty(count, before, after).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, after).uniform_(-bound, bound))

    def forward(
        self,
        features: Features,
        action: Tensor,
        members: Tensor | slice | None = None,
        frozen: bool = False,
    ) -> Tensor:
        x = _joined(features, action)
        *hidden, (last_weight, last_bias) = [
            [_chosen(each, members, frozen) for each in layer]
            for layer in zip(self.weights, self.biases, strict=True)
        ]
        x = x.expand(last_weight.shape[0], -1, -1)
        for weight, bias in hidden:
            x = getattr(torch.baddbmm(bias, x, weight), self._activation)()
        if self._outputs > 1:
            return x @ last_weight + last_bias  # Unlike `baddbmm`, this stays float32.
        # A product with one column, as a sum that the compiler fuses with the activation.
        return (x * last_weight.mT).sum(-1) + last_bias.squeeze(-1)


def _chosen(parameter: Tensor, members: Tensor | slice | None, frozen: bool) -> Tensor:
    parameter = parameter.detach() if frozen else parameter
    return parameter if members is None else parameter[members]

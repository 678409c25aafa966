"""An ensemble of action-value networks."""

import itertools

import torch
from torch import Tensor, nn


class Critics(nn.Module):
    """`count` MLPs of one shape. Each layer of them all is one batched matrix product."""

    def __init__(self, count: int, inputs: int, hidden: list[int], activation: str) -> None:
        super().__init__()
        self.count, self._activation = count, activation
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for before, after in itertools.pairwise([inputs, *hidden, 1]):
            bound = before**-0.5  # As nn.Linear starts.
            self.weights.append(torch.empty(count, before, after).uniform_(-bound, bound))
            self.biases.append(torch.empty(count, 1, after).uniform_(-bound, bound))

    def forward(
        self,
        features: Tensor,
        action: Tensor,
        members: Tensor | slice | None = None,
        frozen: bool = False,
    ) -> Tensor:
        """`[members, rows]`. If `frozen`, gradients reach the inputs and not these weights."""
        x = torch.cat([features, action.reshape(features.shape[0], -1)], 1)
        *hidden, (last_weight, last_bias) = [
            [_chosen(each, members, frozen) for each in layer]
            for layer in zip(self.weights, self.biases, strict=True)
        ]
        x = x.expand(last_weight.shape[0], -1, -1)
        for weight, bias in hidden:
            x = getattr(torch.baddbmm(bias, x, weight), self._activation)()
        # A product with one column, as a sum that the compiler fuses with the activation.
        return (x * last_weight.mT).sum(-1) + last_bias.squeeze(-1)


def _chosen(parameter: Tensor, members: Tensor | slice | None, frozen: bool) -> Tensor:
    parameter = parameter.detach() if frozen else parameter
    return parameter if members is None else parameter[members]

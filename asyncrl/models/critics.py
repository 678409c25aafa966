"""An ensemble of action-value networks."""

import itertools

import torch
from torch import Tensor, nn


class Critics(nn.Module):
    """`count` MLPs of one shape. Each layer of them all is one batched matrix product."""

    def __init__(self, count: int, inputs: int, hidden: list[int], activation: str) -> None:
        super().__init__()
        self.count, self._activation = count, f"{activation}_"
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
        x = torch.cat([features, action.flatten(1)], 1)
        for i, layer in enumerate(zip(self.weights, self.biases, strict=True)):
            weight, bias = (each.detach() for each in layer) if frozen else layer
            if members is not None:
                weight, bias = weight[members], bias[members]
            x = getattr(x, self._activation)() if i else x.expand(len(weight), -1, -1)
            x = torch.baddbmm(bias, x, weight)
        return x.squeeze(-1)

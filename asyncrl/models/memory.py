"""A recurrent layer that forgets at the end of each episode."""

import torch
from torch import Tensor, nn


class Memory(nn.Module):
    """A GRU. Its output is added to its input, so what needs no memory is learned as fast."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(size, size)

    def forward(self, x: Tensor, state: Tensor, done: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output and the state after each step.

        For one step `x` and `state` are `[rows, size]`. A sequence is `[time, rows, size]`: it
        starts from `state[0]`, and again from zeros after each step that is `done`.
        """
        if done is None:
            after = self.cell(x, state)
        else:
            states, state = [], state[0]
            for step, going in zip(x, ~done.unsqueeze(-1), strict=True):
                states.append(self.cell(step, state))
                state = states[-1] * going
            after = torch.stack(states)
        return x + after, after

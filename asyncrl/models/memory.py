"""A recurrent layer that forgets at the end of each episode."""

import torch
from torch import Tensor, nn


class Memory(nn.Module):
    """A GRU. Its output is added to its input, so what needs no memory is learned as fast."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(size, size)

    def forward(
        self, x: Tensor, state: Tensor, done: Tensor | None, valid: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output and the state after each step.

        For one step `x` and `state` are `[rows, size]`. A sequence is `[time, rows, size]`: it
        starts from `state[0]`, and again from zeros after each step that is `done`. After one
        that is not `valid`, it goes on from the stored `state`.
        """
        if done is None:
            after = self.cell(x, state)
        else:
            states, stored, state = [], state, state[0]
            for t, (step, going) in enumerate(zip(x, ~done.unsqueeze(-1), strict=True)):
                if t and valid is not None:
                    state = state.where(valid[t - 1, :, None], stored[t])
                states.append(self.cell(step, state))
                state = states[-1] * going
            after = torch.stack(states)
        return x + after, after

"""A network for the board of a game, which finds the same patterns anywhere on it."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from asyncrl.models.config import ModelConfig
from asyncrl.models.encoders import initialised


class BoardEncoder(nn.Module):
    """3x3 convolutions on the board and whose turn it is, then `model.hidden` with the legal moves.

    It takes raw observations of an `OpenSpielEnv`, whose `board` is `[planes, height, width]`.
    Normalising each square by its own statistics would make one pattern look different on each.
    """

    def __init__(
        self, board: Sequence[int], actions: int, channels: Sequence[int], config: ModelConfig
    ) -> None:
        super().__init__()
        planes, height, width = board
        self.convolutions = nn.ModuleList(
            initialised(nn.Conv2d(*pair, 3, padding=1))
            for pair in itertools.pairwise([planes + 1, *channels])
        )
        widths = [channels[-1] * height * width + actions, *config.hidden]
        self.layers = nn.ModuleList(
            initialised(nn.Linear(*pair)) for pair in itertools.pairwise(widths)
        )
        self.size, self._activation = widths[-1], config.activation

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        board = obs["observation"]
        turn = obs["player"].float().view(-1, 1, 1, 1).expand_as(board[:, :1])
        x = torch.cat([board, turn], 1).contiguous(memory_format=torch.channels_last)
        for convolution in self.convolutions:
            x = convolution(x).relu()
        x = torch.cat([x.permute(0, 2, 3, 1).flatten(1), obs["action_mask"].float()], 1)
        for layer in self.layers:
            x = getattr(layer(x), self._activation)()
        return x

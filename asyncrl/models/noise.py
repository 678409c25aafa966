"""Exploration noise that lasts from one step of an env to the next."""

import math

import torch
from torch import Tensor

from asyncrl.data import Batch


class EnvNoise:
    """Standard normal noise of one shape for each env. It starts afresh with each episode."""

    def __init__(self, *shape: int) -> None:
        self._shape = shape
        self._latest: dict[int, Tensor] = {}

    def drifting(self, inputs: Batch, theta: float) -> Tensor:
        """An Ornstein-Uhlenbeck process: x = (1 - theta) x + noise, scaled to a deviation of 1."""
        fresh, last = self._draw(inputs)
        moved = (1 - theta) * last + math.sqrt(1 - (1 - theta) ** 2) * fresh
        return self._keep(inputs, fresh, moved, inputs.episode_step == 0)

    def held(self, inputs: Batch, steps: int) -> Tensor:
        """Noise that stays the same for `steps` steps, and is then drawn again."""
        fresh, last = self._draw(inputs)
        return self._keep(inputs, fresh, last, inputs.episode_step % steps == 0)

    def _draw(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        """Fresh noise for each row, and the noise that the row's env had last."""
        fresh = torch.randn(len(inputs.env), *self._shape, device=inputs.env.device)
        pairs = zip(inputs.env.tolist(), fresh, strict=True)
        return fresh, torch.stack([self._latest.get(env, row) for env, row in pairs])

    def _keep(self, inputs: Batch, fresh: Tensor, going_on: Tensor, anew: Tensor) -> Tensor:
        noise = torch.where(anew.view(-1, *[1] * len(self._shape)), fresh, going_on)
        self._latest.update(zip(inputs.env.tolist(), map(torch.clone, noise), strict=True))
        return noise

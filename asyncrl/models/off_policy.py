"""What a model knows so that it can explore on a schedule."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from asyncrl.models.config import ModelConfig
from asyncrl.models.model import Model


class OffPolicyModel(Model):
    """It gets the algorithm's settings as `self.algo`, because they shape networks and noise.

    To explore, `act` also gets each row's `inputs.env` and `inputs.episode_step`. The envs of
    training are numbered below `self.env_count`. An off-policy algorithm needs such a model, and
    any other may have one.
    """

    env_steps: Tensor
    """Of the run so far. Like `env_count`, it travels with the weights."""
    env_count: Tensor
    starts_trained = False
    """Whether the run took its weights from another, so that they are worth acting with."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: ModelConfig | None,
        algo: Any,
    ) -> None:
        super().__init__(observation_space, action_space, config)
        self.algo = algo
        self.register_buffer("env_steps", torch.tensor(0))
        self.register_buffer("env_count", torch.tensor(1))

    @property
    def warming_up(self) -> Tensor:
        """Whether exploration should still be uniformly random. A tensor, so `act` can compile."""
        usual = 0 if self.starts_trained else getattr(self.algo, "learning_starts", 0)
        steps = getattr(self.algo, "random_steps", None)
        return self.env_steps < (usual if steps is None else steps)

    def anneal(self, start: Any, end: Any, steps: int) -> Tensor:
        """A value that moves in a line from `start` to `end` over the run's first `steps`."""
        return start + (end - start) * (self.env_steps / steps).clamp_max(1)

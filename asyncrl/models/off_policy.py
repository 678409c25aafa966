"""The base of models that explore on a schedule, and whose memory can learn from replay."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from asyncrl.data import Batch, Nest
from asyncrl.models.config import ModelConfig
from asyncrl.models.memory import Memory
from asyncrl.models.model import Model


class OffPolicyModel(Model):
    """A model with the algorithm's settings as `self.algo`, which shape its networks and noise.

    To explore, `act` also gets each row's `inputs.env` and `inputs.episode_step`. The envs of
    training are numbered below `self.env_count`. An off-policy algorithm needs such a model, and
    any other may have one.
    """

    env_steps: Tensor
    """The run's env steps so far. Like `env_count`, it reaches actors with the weights."""
    env_count: Tensor
    memory: Memory
    """A recurrent model sets this to `self.make_memory(self.state_size)`."""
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

    def anneal(self, start: float | Tensor, end: float | Tensor, steps: int) -> Tensor:
        """A value that moves in a line from `start` to `end` over the run's first `steps`."""
        return start + (end - start) * (self.env_steps / steps).clamp_max(1)

    def memory_input(self, obs: Nest) -> Tensor:
        """What `self.memory` reads of each observation, as `[rows, state_size]`."""
        raise NotImplementedError(
            f"{type(self).__name__} has a recurrent state, so it must define memory_input(obs)."
        )

    def states(self, steps: Batch) -> tuple[Tensor, Tensor]:
        """The states before and after each step of `[time, rows]` sequences, by these weights.

        A sequence starts from the state that was stored at its first `burn_in` step. Those steps
        bring the state up to date, and pass no gradients (Kapturowski et al. 2019).
        """

        def unroll(part: Mapping[str, Nest], state: Tensor) -> Tensor:
            inputs = self.memory_input(part["obs"]).view_as(state)
            return self.memory.unroll(inputs, state, part["padding"])

        first = steps.state[0]
        if burn_in := steps.get("burn_in"):
            with torch.no_grad():
                refreshed = unroll(burn_in, burn_in["state"])[-1]
            first = torch.where(burn_in["padding"][-1, :, None], first, refreshed)
        after = unroll(steps, first.expand_as(steps.state))
        return torch.cat([first[None], after[:-1]]), after

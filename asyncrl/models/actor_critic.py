"""A policy and a value function."""

from typing import Any

import torch
from torch import Tensor

from asyncrl.data import Batch, Nest
from asyncrl.errors import ConfigError
from asyncrl.models.distributions import Distribution
from asyncrl.models.encoders import linear
from asyncrl.models.memory import Memories
from asyncrl.models.model import Model
from asyncrl.models.observations import has_images


class ActorCritic(Model):
    """`model(batch)` gives `policy`, a distribution; `value`; and the policy's `features`.

    To add a head, extend `forward`. `feature_size` is the width of `features`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shared, alike = self.config.shared, self.actor_space is self.critic_space
        if shared is None:
            shared = alike and has_images(self.actor_space)
        if shared and not alike:
            raise ConfigError("One encoder cannot read two groups of keys. Remove model.shared.")
        self.encoder = self.make_encoder()
        self.value_encoder = None if shared else self.make_encoder(critic=True)
        self._alike = alike
        self.feature_size = self.encoder.size
        self._value_size = (self.value_encoder or self.encoder).size
        if self.config.recurrent and self._value_size != self.feature_size:
            raise ConfigError(
                "model.recurrent needs as many features for the value as for the policy, but "
                f"there are {self._value_size} and {self.feature_size}. Set model.hidden."
            )
        count = self.config.recurrent * (1 if shared else 2)
        self.memories = Memories(count, self.feature_size)
        self.state_size = count * self.feature_size
        self.policy_head = self.make_policy_head(self.feature_size)
        self.value_head = linear(self._value_size, 1, gain=1.0)

    def forward(self, inputs: Batch) -> Batch:
        """`inputs` are rows or `[time, batch]`, and the outputs have the same leading axes."""
        obs, leading = self.preprocess(inputs.obs), self.preprocess.leading(inputs.obs)
        towers = [self.encoder(obs)]
        if not self.preprocess.serves_critic(inputs.obs):  # It only acts, so the value is unused.
            towers.append(towers[0].new_zeros(towers[0].shape[0], self._value_size))
        elif self.value_encoder is not None:
            seen = obs if self._alike else self.preprocess(inputs.obs, critic=True)
            towers.append(self.value_encoder(seen))
        if len(leading) != 1:
            towers = [x.reshape(*leading, -1) for x in towers]
        outputs = Batch()
        if self.state_size:
            states = inputs.state.unflatten(-1, (len(towers), -1)).movedim(-2, 0)
            breaks = _breaks(inputs) if len(leading) == 2 else ()
            remembering, states = self.memories(torch.stack(towers), states, *breaks)
            towers, outputs.next_state = list(remembering), states.movedim(0, -2).flatten(-2)
        outputs.features = towers[0]
        outputs.policy = self.policy_head(towers[0], inputs.get("action_mask"))
        outputs.value = self.value_head(towers[-1]).squeeze(-1)
        return outputs

    def act(self, inputs: Batch, deterministic: bool) -> dict[str, Nest]:
        outputs = self(inputs)
        action = outputs.policy.mode() if deterministic else outputs.policy.sample()
        state = {"next_state": outputs.next_state} if self.state_size else {}
        return {"action": action, "log_prob": outputs.policy.log_prob(action), **state}

    def distribution(self, inputs: Batch) -> Distribution:
        return self(inputs).policy

    def value(self, inputs: Batch) -> Tensor:
        return self(inputs).value


def _breaks(steps: Batch) -> tuple[Tensor, Tensor | None]:
    """After which steps the memory is cleared, and after which it leads on to the next step.

    Stored states decide this where the batch has them, because a Loop may act without observing,
    or play on after a done step.
    """
    done, linked = steps.terminated | steps.truncated, steps.get("valid")
    if "next_state" in steps:
        following = steps.state.roll(-1, 0)
        same = (following == steps.next_state).all(-1)
        return done & ~following.any(-1), same if linked is None else linked & same
    return done, linked

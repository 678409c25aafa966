"""A policy and a value function."""

from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.data import Batch, Nest
from asyncrl.models.actions import PolicyHead
from asyncrl.models.dense import Tower, dense
from asyncrl.models.encoders import Encoder, linear
from asyncrl.models.memory import Memory
from asyncrl.models.model import Model
from asyncrl.models.observations import has_images

_STOCK_TOWERS = Encoder, Encoder, PolicyHead, nn.Linear


class ActorCritic(Model):
    """`model(batch)` gives `policy`, a distribution; `value`; and the policy's `features`.

    To add a head, extend `forward`. `feature_size` is the width of `features`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        shared = self.config.shared
        if shared is None:
            shared = has_images(self.observation_space)
        self.encoder: Any = self.make_encoder()
        self.value_encoder: Any = None if shared else self.make_encoder()
        self.feature_size = self.encoder.size
        count = self.config.recurrent * (1 if shared else 2)
        self.memories = nn.ModuleList(Memory(self.feature_size) for _ in range(count))
        self.state_size = count * self.feature_size
        self.policy_head = self.make_policy_head(self.feature_size)
        self.value_head = linear(self.feature_size, 1, gain=1.0)

    def forward(self, inputs: Batch) -> Batch:
        """`inputs` are rows or `[time, batch]`, and the outputs have the same leading axes."""
        obs, leading = self.preprocess(inputs.obs), self.preprocess.leading(inputs.obs)
        if len(leading) == 1 and (quick := self._both_at_once(obs, inputs.get("action_mask"))):
            return quick
        towers = [self.encoder(obs)]
        if self.value_encoder is not None:
            towers.append(self.value_encoder(obs))
        if len(leading) != 1:
            towers = [x.reshape(*leading, -1) for x in towers]
        outputs = Batch()
        if self.state_size:
            done, linked = _breaks(inputs) if len(leading) == 2 else (None, None)
            states = inputs.state.split(self.feature_size, -1)
            each = zip(self.memories, towers, states, strict=True)
            pairs = [memory(x, state, done, linked) for memory, x, state in each]
            towers = [x for x, _ in pairs]
            outputs.next_state = torch.cat([state for _, state in pairs], -1)
        outputs.features = towers[0]
        outputs.policy = self.policy_head(towers[0], inputs.get("action_mask"))
        outputs.value = self.value_head(towers[-1]).squeeze(-1)
        return outputs

    def act(self, inputs: Batch, deterministic: bool) -> dict[str, Nest]:
        if self._is_plain():
            features = self.encoder(self.preprocess(inputs.obs))
            outputs = Batch(policy=self.policy_head(features, inputs.get("action_mask")))
        else:
            outputs = self(inputs)
        action = outputs.policy.mode() if deterministic else outputs.policy.sample()
        state = {"next_state": outputs.next_state} if self.state_size else {}
        return {"action": action, "log_prob": outputs.policy.log_prob(action), **state}

    def value(self, inputs: Batch) -> Tensor:
        if self._is_plain() and len(self.preprocess.leading(inputs.obs)) == 1:
            encoder = self.value_encoder or self.encoder
            return self.value_head(encoder(self.preprocess(inputs.obs))).squeeze(-1)
        return self(inputs).value

    def _both_at_once(self, obs: Nest, mask: Tensor | None) -> Batch | None:
        """Two stock MLPs run with their heads as one piece, which is quicker."""
        parts = self.encoder, self.value_encoder, self.policy_head, self.value_head
        first, second, head, value_head = parts
        if self.state_size or tuple(map(type, parts)) != _STOCK_TOWERS or first.cnns:
            return None
        towers = Tower(list(first.layers), head.layers()), Tower(list(second.layers), [value_head])
        features, *outputs, _, value = dense(first.join(obs), self.config.activation, *towers)
        policy = head.distribution(outputs, mask)
        return Batch(features=features, policy=policy, value=value.squeeze(-1))

    def _is_plain(self) -> bool:
        """Whether the policy and the value can each be had without the other."""
        return type(self).forward is ActorCritic.forward and not self.state_size


def _breaks(steps: Batch) -> tuple[Tensor, Tensor | None]:
    """After which steps the memory is cleared, and after which it leads on to the next step.

    The stored states tell best. A Loop may act without observing, or play on after a done step.
    """
    done, linked = steps.terminated | steps.truncated, steps.get("valid")
    if "next_state" in steps:
        following = steps.state.roll(-1, 0)
        same = (following == steps.next_state).all(-1)
        return done & ~following.any(-1), same if linked is None else linked & same
    return done, linked

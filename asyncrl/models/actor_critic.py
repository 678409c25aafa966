"""A policy and a value function."""

from typing import Any

from torch import Tensor

from asyncrl.data import Batch, Nest
from asyncrl.models.encoders import linear
from asyncrl.models.model import Model


class ActorCritic(Model):
    """`model(batch)` gives `policy`, a distribution; `value`; and the policy's `features`.

    To add a head, extend `forward`. `feature_size` is the width of `features`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.encoder = self.make_encoder()
        self.value_encoder = None if self.config.shared else self.make_encoder()
        self.feature_size = self.encoder.size
        self.policy_head = self.make_policy_head(self.feature_size)
        self.value_head = linear(self.feature_size, 1, gain=1.0)

    def forward(self, inputs: Batch) -> Batch:
        """`inputs.obs` may have any leading axes, and the outputs have the same."""
        obs, leading = self.preprocess(inputs.obs), self.preprocess.leading(inputs.obs)
        features = self.encoder(obs)
        value = self.value_head(features if self.value_encoder is None else self.value_encoder(obs))
        if len(leading) != 1:
            features = features.reshape(*leading, -1)
        return Batch(
            policy=self.policy_head(features), value=value.reshape(leading), features=features
        )

    def act(self, inputs: Batch, deterministic: bool) -> dict[str, Nest]:
        if type(self).forward is ActorCritic.forward:  # Then the value can be left out.
            policy = self.policy_head(self.encoder(self.preprocess(inputs.obs)))
        else:
            policy = self(inputs).policy
        action = policy.mode() if deterministic else policy.sample()
        return {"action": action, "log_prob": policy.log_prob(action)}

    def value(self, inputs: Batch) -> Tensor:
        return self(inputs).value

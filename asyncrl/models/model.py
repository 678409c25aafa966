"""What every algorithm's model is."""

from typing import Any, NamedTuple

import torch
from gymnasium import Space
from gymnasium.spaces import Text
from torch import Tensor, nn

from asyncrl.data import DEFAULT_MODULE, Batch, Nest, map_nest
from asyncrl.errors import ConfigError, suggest
from asyncrl.models.actions import PolicyHead, ToEnv
from asyncrl.models.config import ModelConfig
from asyncrl.models.distributions import Distribution
from asyncrl.models.encoders import Encoder, OwnEncoder
from asyncrl.models.groups import groups_of
from asyncrl.models.language_model import LanguageModel
from asyncrl.models.memory import Memory
from asyncrl.models.moments import RunningMoments
from asyncrl.models.observations import Preprocessor
from asyncrl.spaces import Spaces, blank


class Model(nn.Module):
    """The networks of one policy, with its observation statistics and its action scaling.

    ```
    class Greedy(Model):
        def __init__(self, *args):
            super().__init__(*args)
            self.encoder = self.make_encoder()
            self.head = self.make_policy_head(self.encoder.size)

        def act(self, inputs, deterministic):
            features = self.encoder(self.preprocess(inputs.obs))
            policy = self.head(features, inputs.get("action_mask"))
            action = policy.mode() if deterministic else policy.sample()
            return {"action": action, "log_prob": policy.log_prob(action)}
    ```
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: ModelConfig | None = None,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.config = config or ModelConfig()
        groups = self.actor_space, self.critic_space = groups_of(observation_space, self.config)
        self.preprocess = Preprocessor(observation_space, self.config.normalize_obs, groups)
        self.has_critic_encoder = False
        self._frozen_names: list[str] = []
        self.to_env = ToEnv(action_space)
        self.returns = RunningMoments()
        self.state_size = 0
        """If more than 0, `act` gets `inputs.state`, zeros at first, and gives `next_state`."""

    @property
    def reward_scale(self) -> Tensor:
        """What rewards are multiplied by for training, so the unit of `value`.

        It is one over the root mean square of the returns. Their deviation would blow up rewards
        that are large and nearly equal, and clipping those would change the task.
        """
        square = self.returns.variance + self.returns.mean.square()
        return torch.where((self.returns.count > 0) & (square > 0), square.rsqrt(), 1.0)

    @staticmethod
    def needs(action_space: Space[Any]) -> str | None:
        """None if this model suits the space, and otherwise words for the kind that it needs."""
        return "actions that are not text" if isinstance(action_space, Text) else None

    def act(self, inputs: Batch, deterministic: bool) -> dict[str, Nest]:
        """An `action` for each row of `inputs.obs`, and its `log_prob` if the loss needs one.

        If the env has masks, it must obey `inputs.action_mask`. Any other output, one row per
        observation, reaches the loss in `batch.extras`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define act(inputs, deterministic).")

    def distribution(self, inputs: Batch) -> Distribution:
        """What `act` samples from. Only `Policy.distribution` needs it."""
        raise NotImplementedError(f"{type(self).__name__} defines no distribution(inputs).")

    def value(self, inputs: Batch) -> Tensor:
        """The expected return of each row of `inputs.obs`."""
        raise NotImplementedError(f"{type(self).__name__} defines no value(inputs).")

    def make_encoder(
        self, config: ModelConfig | None = None, critic: bool = False
    ) -> Encoder | OwnEncoder:
        """A new network from `self.preprocess(obs, critic)` to `[rows, encoder.size]`."""
        example = map_nest(torch.from_numpy, blank(self.observation_space, 1))
        config, space = config or self.config, self.critic_space if critic else self.actor_space
        kind = OwnEncoder if config.encoder else Encoder
        self.has_critic_encoder |= critic
        with torch.no_grad():
            return kind(space, self.preprocess(example, critic), config)

    def make_memory(self, features: int) -> Memory:
        """A new GRU, whose state is as wide as its input. Add that to `state_size`."""
        return Memory(features)

    def make_policy_head(self, features: int) -> PolicyHead:
        """A new layer from features to a distribution over the action space."""
        return PolicyHead(features, self.action_space, self.config.log_std)

    def freeze_parts(self, *names: str) -> None:
        """These parts keep their weights and statistics, and so does the normaliser."""
        parts = dict(self.named_modules())
        for name in names:
            if not name or name not in parts:
                own = [key for key, x in self.named_children() if any(True for _ in x.parameters())]
                raise ConfigError(f"model.freeze: the model has no {name}. {suggest(name, own)}")
            parts[name].requires_grad_(False)
        self._frozen_names += names

    def frozen_parts(self) -> list[nn.Module]:
        """Those that were named, and the layers of encoders whose weights take no gradient."""
        layers = (layer for encoder in self._encoders() for layer in encoder.modules())
        return [*map(self.get_submodule, self._frozen_names), *filter(_is_frozen, layers)]

    def holds_normalizer(self) -> bool:
        """Whether a frozen layer reads its output, and would give other features if it moved."""
        firsts = (next(encoder.parameters(), None) for encoder in self._encoders())
        return bool(self._frozen_names) or any(
            x is not None and not x.requires_grad for x in firsts
        )

    def _encoders(self) -> list[nn.Module]:
        return [x for x in self.modules() if isinstance(x, Encoder | OwnEncoder)]


def _is_frozen(layer: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in layer.parameters()} == {False}


class ModelSpec(NamedTuple):
    """Enough to build a run's model in any process."""

    cls: Any
    spaces: Spaces
    config: ModelConfig
    policy: str = DEFAULT_MODULE
    state_size: int = 0
    algo: Any = None
    """The algorithm's settings, if the model is an `OffPolicyModel` or a `LanguageModel`."""
    starts_trained: bool = False
    precision: str = "float32"
    """Of a language model."""

    def build(self) -> Model:
        if issubclass(self.cls, LanguageModel):
            return self.cls(self.config, self.algo.temperature, self.precision == "bf16")
        model = self.cls(*self.spaces, self.config, *[self.algo] * bool(self.algo))
        if self.algo:
            model.starts_trained = self.starts_trained
        model.freeze_parts(*self.config.freeze)
        return model

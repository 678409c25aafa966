"""An actor of continuous actions, and critics of those actions."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor, nn

from asyncrl.compute.precision import Float32Linear
from asyncrl.data import Batch, Nest, map_nest
from asyncrl.errors import ConfigError
from asyncrl.models.actions import is_bounded
from asyncrl.models.config import ModelConfig
from asyncrl.models.critics import Critics, Ensemble, Features, Views
from asyncrl.models.distributions import Distribution
from asyncrl.models.noise import EnvNoise
from asyncrl.models.observations import has_images, image_axes, shifted
from asyncrl.models.off_policy import OffPolicyModel
from asyncrl.settings import setting
from asyncrl.spaces import map_space

_IMAGE_FEATURES = 64


class Actor(nn.Module):
    """An MLP from features to the mean action, before it is squashed by tanh."""

    def __init__(
        self,
        encoder: nn.Module | None,
        inputs: int,
        outputs: int,
        config: ModelConfig,
        bound: float | None,
    ) -> None:
        """The actor has an `encoder` of its own if it sees other keys than the critics do."""
        super().__init__()
        self.encoder = encoder
        widths = [inputs, *config.hidden]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
        self.head = Float32Linear(widths[-1], outputs)
        self.size = widths[-1]
        self._activation, self._bound = config.activation, bound

    def forward(self, features: Features) -> tuple[Tensor, Tensor]:
        """The mean, and the last hidden layer, which is `size` wide."""
        if isinstance(features, Views):
            assert self.encoder is not None
            x = self.encoder(features.actor)
        else:
            x = features
        for layer in self.layers:
            x = getattr(layer(x), self._activation)()
        mean = self.head(x)
        return self._bound * (mean / self._bound).tanh() if self._bound else mean, x


class QActorCritic(OffPolicyModel):
    """`actor` and `critics` both read `features(obs)`. Only the critics' loss should train those.

    A subclass writes `explore`. Inside the model, an action is a flat row on [-1, 1].
    """

    @dataclass
    class Settings:
        """What an algorithm's `Config` needs for this model."""

        critics: int = setting(2, "Critics in the ensemble.", ge=1, le=1000)
        critic_hidden: list[int] | None = setting(
            None, "Widths of the critics' layers; null is `model.hidden`.", ge=1, le=65_536
        )
        critic_layer_norm: bool = setting(False, "Normalise each layer of the critics.")
        critic_dropout: float = setting(0.0, "Dropout in critics and their targets.", ge=0, le=0.9)
        noise: Literal["gaussian", "ou"] = setting(
            "gaussian", "Drawn afresh at each step, or Ornstein-Uhlenbeck noise for each Loop."
        )
        ou_theta: float = setting(0.15, "The share of `ou` noise that a step forgets.", gt=0, le=1)
        sde: bool = setting(False, "gSDE: noise that is a function of the state.")
        sde_steps: int = setting(8, "Env steps between draws of gSDE's function.", ge=1)
        mean_bound: float | None = setting(
            None, "Keep the mean within this, by tanh, before the action is squashed.", gt=0
        )
        shift: int = setting(4, "Pixels by which training moves images at random.", ge=0)
        memory_size: int = setting(64, "Width of the GRU of `model.recurrent`.", ge=1, le=65_536)

        def __post_init__(self) -> None:
            if self.sde and self.noise == "ou":
                raise ConfigError(
                    "algo.sde=true is noise of its own kind, and cannot be combined with "
                    "algo.noise=ou. Set algo.sde=false or algo.noise=gaussian."
                )

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        config, algo = self.config, self.algo
        self.action_size = math.prod(self.action_space.shape or ())
        self.encoder, self.bottleneck, size = self._make_reader(critic=True)
        if config.recurrent:
            if self.actor_space is not self.critic_space:
                raise ConfigError(
                    f"The actor and the critics of {type(self).__name__} share one memory, so "
                    "they must see the same keys. Remove model.critic_keys or model.recurrent."
                )
            self.state_size = algo.memory_size
            self.to_memory = nn.Sequential(nn.Linear(size, self.state_size), nn.Tanh())
            self.memory = self.make_memory(self.state_size)
            size += self.state_size
        own, actor_size = None, size
        if self.actor_space is not self.critic_space:
            *layers, actor_size = self._make_reader(critic=False)
            own = nn.Sequential(*layers)
        self.actor = Actor(own, actor_size, self.action_size, config, algo.mean_bound)
        self.critics = self.make_critics(size + self.action_size)
        self._noise = EnvNoise(*[self.actor.size] * algo.sde, self.action_size)
        self._actor_images, self._critic_images = [
            map_space(lambda x: bool(image_axes(x)), space)
            for space in (self.actor_space, self.critic_space)
        ]

    @staticmethod
    def needs(action_space: Space[Any]) -> str | None:
        return None if is_bounded(action_space) else "a bounded Box action space"

    def make_critics(self, inputs: int, outputs: int = 1) -> nn.Module:
        """Override it to return an `asyncrl.Ensemble` of your own modules."""
        algo, activation = self.algo, self.config.activation
        widths = [inputs, *(algo.critic_hidden or self.config.hidden)]
        if not (algo.critic_layer_norm or algo.critic_dropout):
            return Critics(algo.critics, [*widths, outputs], activation)

        def critic() -> nn.Module:
            layers: list[nn.Module] = []
            for before, after in itertools.pairwise(widths):
                layers += [nn.Linear(before, after)]
                layers += [nn.Dropout(algo.critic_dropout)] * bool(algo.critic_dropout)
                layers += [nn.LayerNorm(after)] * algo.critic_layer_norm
                layers += [nn.ReLU() if activation == "relu" else nn.Tanh()]
            return nn.Sequential(*layers, Float32Linear(widths[-1], outputs))

        return Ensemble(critic() for _ in range(algo.critics))

    def forward(
        self, features: Features, action: Tensor, members: Tensor | slice | None = None
    ) -> Tensor:
        """The critics' values, so that a target network that is a whole model is called alike."""
        return self.critics(features, action, members)

    def features(self, obs: Nest, augment: bool = False, state: Tensor | None = None) -> Features:
        """What the actor and the critics read. With `model.critic_keys`, each takes its own part.

        A recurrent model needs the `state` from before `obs`, and its features end with the state
        after it. It never augments images, because a random shift would look like motion.
        """
        if self.state_size:
            if state is None:
                raise ValueError(
                    "A recurrent model needs its state too: features(batch.obs, state=batch.state)"
                    ", or features(batch.next_obs, state=batch.next_state)."
                )
            features = self._encode(obs)
            return torch.cat([features, self.memory(self.to_memory(features), state)[1]], 1)
        shared = self.actor.encoder is None
        if not (shared or self.preprocess.serves_critic(obs)):  # A deployed policy only acts.
            return Views(torch.zeros(()), self._seen(obs, False, augment))
        features = self._encode(obs, augment)
        return features if shared else Views(features, self._seen(obs, False, augment))

    def memory_input(self, obs: Nest) -> Tensor:
        return self.to_memory(self._encode(obs))

    def _encode(self, obs: Nest, augment: bool = False) -> Tensor:
        return self.bottleneck(self.encoder(self._seen(obs, True, augment)))

    def _seen(self, obs: Nest, critic: bool, augment: bool) -> Nest:
        """The preprocessed keys of the critics or of the actor, with images shifted if asked."""
        obs = self.preprocess(obs, critic)
        if augment and (most := self.algo.shift):
            images = self._critic_images if critic else self._actor_images
            obs = map_nest(lambda image, x: shifted(x, most) if image else x, images, obs)
        return obs

    def _make_reader(self, critic: bool) -> tuple[nn.Module, nn.Module, int]:
        """An encoder, the layers that follow it, and the width of their output."""
        encoder = self.make_encoder(dataclasses.replace(self.config, hidden=[]), critic)
        if self.config.encoder or not has_images(self.critic_space if critic else self.actor_space):
            return encoder, nn.Sequential(), encoder.size
        # As in DrQ-v2. It keeps the critics small, and their inputs on one scale.
        size = _IMAGE_FEATURES
        layers = nn.Linear(encoder.size, size), nn.LayerNorm(size), nn.Tanh()
        return encoder, nn.Sequential(*layers), size

    def explore(self, inputs: Batch, mean: Tensor, hidden: Tensor) -> Tensor:
        """Noisy actions, given the mean and the last hidden layer that `actor` gave."""
        raise NotImplementedError

    def noise(self, inputs: Batch) -> Tensor:
        """Standard normal `[rows, actions]` noise, or for gSDE `[rows, actor.size, actions]`."""
        if self.algo.sde:
            return self._noise.held(inputs, self.algo.sde_steps)
        if self.algo.noise == "ou":
            return self._noise.drifting(inputs, self.algo.ou_theta)
        return torch.randn(inputs.env.shape[0], self.action_size, device=inputs.env.device)

    def act(self, inputs: Batch, deterministic: bool) -> dict[str, Nest]:
        features = self.features(inputs.obs, state=inputs.get("state"))
        mean, hidden = self.actor(features)
        if deterministic:
            action = mean.tanh()
        else:
            uniform = torch.rand_like(mean) * 2 - 1
            action = torch.where(self.warming_up, uniform, self.explore(inputs, mean, hidden))
        outputs = {"action": action.reshape(-1, *self.action_space.shape or ())}
        if self.state_size and isinstance(features, Tensor):
            outputs["next_state"] = features[:, -self.state_size :]
        return outputs

    def distribution(self, inputs: Batch) -> Distribution:
        raise NotImplementedError(
            f"{type(self).__name__} learns one action for each observation, and no distribution. "
            "Use policy.act, or train an algorithm that has one, such as sac or ppo."
        )

    def value(self, inputs: Batch) -> Tensor:
        features = self.features(inputs.obs, state=inputs.get("state"))
        values = self.critics(features, self.actor(features)[0].tanh()).mean(0)
        return values.mean(1) if values.ndim == 2 else values

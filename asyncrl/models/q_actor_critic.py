"""An actor of continuous actions, and critics of those actions."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor, nn

from asyncrl.data import Batch, Nest, map_nest
from asyncrl.errors import ConfigError
from asyncrl.models.actions import is_bounded
from asyncrl.models.critics import Critics, Ensemble, Views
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
        self, encoder: nn.Module | None, inputs: int, outputs: int, config: Any, bound: float | None
    ) -> None:
        """It has an `encoder` of its own if it sees other keys than the critics."""
        super().__init__()
        self.encoder = encoder
        widths = [inputs, *config.hidden]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
        self.head = nn.Linear(widths[-1], outputs)
        self.size = widths[-1]
        self._activation, self._bound = config.activation, bound

    def forward(self, features: Any) -> tuple[Tensor, Tensor]:
        """The mean, and the last hidden layer, which is `size` wide."""
        x = features if self.encoder is None else self.encoder(features.actor)
        for layer in self.layers:
            x = getattr(layer(x), self._activation)()
        mean = self.head(x).float()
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
            None, "Widths of their layers; null is `model.hidden`.", ge=1, le=65_536
        )
        critic_layer_norm: bool = setting(False, "Normalise each of those layers.")
        critic_dropout: float = setting(0.0, "Dropout after each, in targets too.", ge=0, le=0.9)
        noise: Literal["gaussian", "ou"] = setting(
            "gaussian", "Drawn afresh at each step, or Ornstein-Uhlenbeck noise for each Loop."
        )
        ou_theta: float = setting(0.15, "The share of `ou` noise that a step forgets.", gt=0, le=1)
        sde: bool = setting(False, "gSDE: noise that is a function of the state.")
        sde_steps: int = setting(8, "Env steps between draws of that function.", ge=1)
        mean_bound: float | None = setting(
            None, "Keep the mean within this, by tanh, before the action is squashed.", gt=0
        )
        shift: int = setting(4, "Pixels by which training moves images at random.", ge=0)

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
        own, actor_size = None, size
        if self.actor_space is not self.critic_space:
            *layers, actor_size = self._make_reader(critic=False)
            own = nn.Sequential(*layers)
        self.actor = Actor(own, actor_size, self.action_size, config, algo.mean_bound)
        self.critics = self.make_critics(size + self.action_size)
        self._noise = EnvNoise(*[self.actor.size] * algo.sde, self.action_size)
        self._images = [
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
            return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))

        return Ensemble(critic() for _ in range(algo.critics))

    def features(self, obs: Nest, augment: bool = False) -> Any:
        """A tensor, or with `model.critic_keys` a pair, of which each side takes its own."""
        shared = self.actor.encoder is None
        if not (shared or self.preprocess.serves_critic(obs)):  # It only acts.
            return Views(torch.zeros(()), self._seen(obs, False, augment))
        features = self.bottleneck(self.encoder(self._seen(obs, True, augment)))
        return features if shared else Views(features, self._seen(obs, False, augment))

    def _seen(self, obs: Nest, critic: bool, augment: bool) -> Nest:
        obs = self.preprocess(obs, critic)
        if augment and (most := self.algo.shift):
            images = self._images[1 if critic else 0]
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
        """Noisy actions, given what `actor` gave."""
        raise NotImplementedError

    def noise(self, inputs: Batch) -> Tensor:
        """Standard normal `[rows, actions]`, or for gSDE `[rows, actor.size, actions]`."""
        if self.algo.sde:
            return self._noise.held(inputs, self.algo.sde_steps)
        if self.algo.noise == "ou":
            return self._noise.drifting(inputs, self.algo.ou_theta)
        return torch.randn(inputs.env.shape[0], self.action_size, device=inputs.env.device)

    def act(self, inputs: Batch, deterministic: bool) -> dict[str, Nest]:
        mean, hidden = self.actor(self.features(inputs.obs))
        if deterministic:
            action = mean.tanh()
        else:
            uniform = torch.rand_like(mean) * 2 - 1
            action = torch.where(self.warming_up, uniform, self.explore(inputs, mean, hidden))
        return {"action": action.reshape(-1, *self.action_space.shape or ())}

    def distribution(self, inputs: Batch) -> Distribution:
        raise NotImplementedError(
            f"{type(self).__name__} learns one action for each observation, and no distribution. "
            "Use policy.act, or train an algorithm that has one, such as sac or ppo."
        )

    def value(self, inputs: Batch) -> Tensor:
        features = self.features(inputs.obs)
        values = self.critics(features, self.actor(features)[0].tanh()).mean(0)
        return values.mean(1) if values.ndim == 2 else values

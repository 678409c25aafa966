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
from asyncrl.models.critics import Critics
from asyncrl.models.noise import EnvNoise
from asyncrl.models.observations import has_images, image_axes, shifted
from asyncrl.models.off_policy import OffPolicyModel
from asyncrl.settings import setting
from asyncrl.spaces import as_nest

_IMAGE_FEATURES = 64


class Actor(nn.Module):
    """An MLP from features to the mean action, before it is squashed by tanh."""

    def __init__(self, inputs: int, outputs: int, config: Any, bound: float | None) -> None:
        super().__init__()
        widths = [inputs, *config.hidden]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))
        self.head = nn.Linear(widths[-1], outputs)
        self.size = widths[-1]
        self._activation, self._bound = config.activation, bound

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the last hidden layer, which is `size` wide."""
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
        self.encoder = self.make_encoder(dataclasses.replace(config, hidden=[]))
        self.bottleneck, size = nn.Sequential(), self.encoder.size
        if has_images(self.observation_space) and not config.encoder:
            # As in DrQ-v2. It keeps the critics small, and their inputs on one scale.
            wide, size = size, _IMAGE_FEATURES
            self.bottleneck.extend([nn.Linear(wide, size), nn.LayerNorm(size), nn.Tanh()])
        self.actor = Actor(size, self.action_size, config, algo.mean_bound)
        self.critics = Critics(
            algo.critics, size + self.action_size, config.hidden, config.activation
        )
        self._noise = EnvNoise(*[self.actor.size] * algo.sde, self.action_size)
        self._images = map_nest(lambda x: bool(image_axes(x)), as_nest(self.observation_space))

    @staticmethod
    def needs(action_space: Space[Any]) -> str | None:
        return None if is_bounded(action_space) else "a bounded Box action space"

    def features(self, obs: Nest, augment: bool = False) -> Tensor:
        obs = self.preprocess(obs)
        if augment and (most := self.algo.shift):
            obs = map_nest(lambda image, x: shifted(x, most) if image else x, self._images, obs)
        return self.bottleneck(self.encoder(obs))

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

    def value(self, inputs: Batch) -> Tensor:
        features = self.features(inputs.obs)
        return self.critics(features, self.actor(features)[0].tanh()).mean(0)

"""The stock actor-critic's policy in numpy, for acting on a CPU.

For a small network the time goes to the overhead of each operation, and numpy's is a quarter of
torch's. Anything else, such as a subclass, acts through torch.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.model import Model
from asyncrl.models.observations import CLIP

_MOST_PARAMETERS = 500_000


def applies_to(model: Model) -> bool:
    observation, action = model.observation_space, model.action_space
    return (
        type(model) is ActorCritic
        and not (model.config.encoder or model.config.recurrent)
        and all(parameter.is_cpu for parameter in model.parameters())
        and sum(parameter.numel() for parameter in model.parameters()) <= _MOST_PARAMETERS
        and isinstance(observation, Box)
        and len(observation.shape) == 1
        and (isinstance(action, Discrete) or (isinstance(action, Box) and len(action.shape) == 1))
    )


class Shortcut:
    """Its arrays are views of the model's tensors, so loading weights needs nothing more."""

    def __init__(self, model: Any, deterministic: bool) -> None:
        self._deterministic = deterministic
        self._random = np.random.default_rng(int(torch.randint(2**62, ())))
        (head,), (to_env,) = model.policy_head.heads, model.to_env.maps
        layers = [*model.encoder.layers, head.layer]
        self._layers = [(_view(layer.weight), _view(layer.bias)[:, None]) for layer in layers]
        self._tanh = model.config.activation == "tanh"
        self._space = model.action_space
        self._normalize = model.config.normalize_obs
        if self._normalize:
            (standardised,) = model.preprocess.parts
            self._mean, self._scale = (
                _view(x)[:, None] for x in (standardised.mean, standardised.scale)
            )
        if isinstance(self._space, Box):
            self._log_std = _view(head.log_std)
            self._bounds = {name: _view(x) for name, x in to_env.named_buffers()}

    def __call__(self, obs: np.ndarray) -> dict[str, np.ndarray]:
        # A column for each env, which is the layout in which numpy is quickest.
        if self._normalize:
            x = np.subtract(obs.T, self._mean, order="C").astype(np.float32, copy=False)
            x *= self._scale
            np.minimum(np.maximum(x, -CLIP, out=x), CLIP, out=x)
        else:
            x = obs.T.astype(np.float32, order="C")
        for i, (weight, bias) in enumerate(self._layers):
            if i:
                np.tanh(x, out=x) if self._tanh else np.maximum(x, 0, out=x)
            x = weight @ x
            x += bias
        return self._normal(x.T.copy()) if isinstance(self._space, Box) else self._categorical(x)

    def _categorical(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        noisy = logits if self._deterministic else logits + self._random.gumbel(size=logits.shape)
        action = noisy.argmax(0)
        log_prob = logits[action, np.arange(len(action))] - np.logaddexp.reduce(logits)
        return {"action": action, "log_prob": log_prob, "env_action": action + self._space.start}

    def _normal(self, mean: np.ndarray) -> dict[str, np.ndarray]:
        noise = self._random.standard_normal(mean.shape, np.float32) * (not self._deterministic)
        action = mean + noise * np.exp(self._log_std)
        log_prob = (-0.5 * noise * noise - (self._log_std + 0.5 * math.log(2 * math.pi))).sum(1)
        bounds = self._bounds
        scaled = bounds["centre"] + action * bounds["radius"]
        scaled = np.minimum(np.maximum(scaled, bounds["low"]), bounds["high"])
        scaled = scaled if self._space.dtype.kind == "f" else scaled.round()
        env_action = scaled.astype(self._space.dtype)
        return {"action": action, "log_prob": log_prob, "env_action": env_action}


def _view(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().numpy()

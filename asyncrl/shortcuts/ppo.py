"""The gradient of `PPO.objective` on the stock model, worked out by hand."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from asyncrl.algorithms.ppo import PPO
from asyncrl.data import Batch
from asyncrl.models import ActorCritic
from asyncrl.models.actions import ILLEGAL, PolicyHead
from asyncrl.models.distributions import Categorical, Normal
from asyncrl.shortcuts.learner import Metrics, QuickLearner
from asyncrl.shortcuts.network import Network, view

_NEEDED = "action", "action_mask", "log_prob", "advantage", "returns", "reward", "valid"


class QuickPPO(PPO, QuickLearner):
    mirrors = PPO, ActorCritic, PolicyHead, Categorical, Normal
    digest = "2a98ac682939a743"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model, layer = self._model, self._gradients.layer
        (head,), activation = model.policy_head.heads, model.config.activation
        towers = (model.encoder, head.layer), (model.value_encoder, model.value_head)
        self._policy, self._critic = (
            Network([*map(layer, x.layers)], [layer(last)], activation) for x, last in towers
        )
        self._log_std = None
        if isinstance(model.action_space, Box):
            self._log_std = view(head.log_std)[:, None], self._gradients[head.log_std]

    @staticmethod
    def suits(model: Any, config: Any) -> bool:
        space = model.action_space
        simple = isinstance(space, Discrete) or (isinstance(space, Box) and len(space.shape) == 1)
        return simple and model.value_encoder is not None and not model.state_size

    def prepare(self, model: Any, batch: Batch) -> Batch:
        batch = super().prepare(model, batch)
        needed = {key: batch[key] for key in _NEEDED if key in batch}
        return Batch(needed, inputs=self._inputs(batch.obs, batch))

    def _value_term(self, batch: Batch) -> tuple[float, Metrics]:
        signals, error = self._critic.forward(batch.inputs)
        error -= batch.returns
        self._critic.backward(signals, error * (2 * self.config.value_coef / error.size))
        loss = float(np.vdot(error, error)) / error.size
        return self.config.value_coef * loss, {"value_loss": loss} if self.last_epoch else {}

    def _policy_term(self, batch: Batch) -> tuple[float, Metrics]:
        config, rows = self.config, len(batch.inputs)
        signals, out = self._policy.forward(batch.inputs)
        policy = _Normal(out, batch, *self._log_std) if self._log_std else _Categorical(out, batch)
        clip = config.clip * self.schedule(config.clip_schedule)
        log_ratio = policy.log_prob - batch.log_prob
        ratio = np.exp(log_ratio)
        gain = ratio * batch.advantage
        cap = np.minimum(np.maximum(ratio, 1 - clip), 1 + clip) * batch.advantage
        clipped = gain > cap
        of_log_prob = np.where(clipped, 0, gain) / -rows
        self._policy.backward(signals, policy.backward(of_log_prob, -config.entropy_coef))
        loss = -float(np.minimum(gain, cap).sum()) / rows
        metrics = {}
        if self.last_epoch:
            metrics = {
                "policy_loss": loss,
                "entropy": policy.entropy(),
                "approx_kl": float((np.expm1(log_ratio) - log_ratio).sum()) / rows,
                "clip_fraction": np.count_nonzero(clipped) / rows,
            }
        return loss - (config.entropy_coef and config.entropy_coef * policy.entropy()), metrics


class _Categorical:
    """`backward` takes the gradients of each `log_prob` and of the mean entropy."""

    def __init__(self, logits: np.ndarray, batch: Batch) -> None:
        self._legal = batch.action_mask.T if "action_mask" in batch else None
        if self._legal is not None:
            logits[~self._legal] = ILLEGAL
        logits -= logits.max(0)
        self._log_p = logits - np.log(np.exp(logits).sum(0))
        self._p, self._taken = np.exp(self._log_p), (batch.action, np.arange(len(batch.action)))
        self.log_prob = self._log_p[self._taken]

    def entropy(self) -> float:
        return -float(np.vdot(self._p, self._log_p)) / len(self.log_prob)

    def backward(self, of_log_prob: np.ndarray, of_entropy: float) -> np.ndarray:
        g = self._p * -of_log_prob
        g[self._taken] += of_log_prob
        if of_entropy:
            terms = self._p * self._log_p
            g -= (terms - self._p * terms.sum(0)) * (of_entropy / len(of_log_prob))
        return g if self._legal is None else g * self._legal


class _Normal:
    def __init__(self, mean: np.ndarray, batch: Batch, log_std: np.ndarray, of_log_std: Any):
        self._precision, self._of_log_std = np.exp(-log_std), of_log_std
        self._z = (batch.action.T - mean) * self._precision
        self._constant = float(log_std.sum()) + len(mean) * 0.5 * math.log(2 * math.pi)
        self.log_prob = -0.5 * np.square(self._z).sum(0) - self._constant

    def entropy(self) -> float:
        return self._constant + 0.5 * len(self._z)

    def backward(self, of_log_prob: np.ndarray, of_entropy: float) -> np.ndarray:
        self._of_log_std[:] = (np.square(self._z) - 1) @ of_log_prob + of_entropy
        return self._z * self._precision * of_log_prob

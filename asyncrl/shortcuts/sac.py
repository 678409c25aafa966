"""The gradient of `SAC.loss` on the stock model, worked out by hand."""

import math
from typing import Any

import numpy as np
import torch

from asyncrl.algorithms.sac import SAC, SquashedGaussian
from asyncrl.data import Batch
from asyncrl.learners import OffPolicyLearner
from asyncrl.models import QActorCritic
from asyncrl.models.critics import Critics
from asyncrl.models.q_actor_critic import Actor
from asyncrl.shortcuts.learner import Metrics, QuickLearner
from asyncrl.shortcuts.network import Layer, Network, view

_LEAST_LOG_STD, _MOST_LOG_STD = -20, 2


class QuickSAC(SAC, QuickLearner):
    mirrors = SAC, SquashedGaussian, QActorCritic, Actor, Critics, OffPolicyLearner
    digest = "0c70c595709abcf9"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model, gradients, activation = self._model, self._gradients, self._model.config.activation
        hidden = [*map(gradients.layer, model.actor.layers)]
        heads = [*map(gradients.layer, (model.actor.head, model.log_std))]
        self._actor = Network(hidden, heads, activation)
        self._critics = _members(model.critics, activation, view, gradients.__getitem__)
        self._target_critics = _members(self.target, activation, view)
        self._log_temperature = view(model.log_temperature)
        self._of_log_temperature = gradients[model.log_temperature]

    @staticmethod
    def suits(model: Any, config: Any) -> bool:
        usual = config.loss == "l2" and config.policy_delay == 1 and config.learn_temperature
        return usual and not (config.sde or config.mean_bound)

    def prepare(self, model: Any, batch: Batch) -> Batch:
        return Batch(batch, **{x: self._inputs(batch[x], batch) for x in ("obs", "next_obs")})

    def _arrays(self, batch: Batch) -> Batch:
        arrays, shape = super()._arrays(batch), (len(batch.reward), self._model.action_size)
        arrays.next_noise, arrays.noise = (torch.randn(shape).numpy().T for _ in range(2))
        return arrays

    def _value_term(self, batch: Batch) -> tuple[float, Metrics]:
        following = _Sample(self._actor, batch.next_obs, batch.next_noise)
        next_value = np.min([x.forward(following.pair)[1][0] for x in self._target_critics], 0)
        soft_value = next_value - np.exp(self._log_temperature) * following.log_prob
        target = batch.reward + batch.discount * soft_value
        pair = np.concatenate([batch.obs, batch.action.reshape(len(target), -1)], 1)
        share = batch.get("weight", 1) / (len(self._critics) * len(target))
        values = np.empty((len(self._critics), len(target)), np.float32)
        for i, critic in enumerate(self._critics):
            signals, values[i] = critic.forward(pair)
            critic.backward(signals, 2 * share * (values[i, None] - target))
        errors = np.abs(values - target)
        error = errors.mean(0)
        if "id" in batch:
            self._errors[self.module_id].append((torch.tensor(batch.id), torch.tensor(error)))
        return float((share * np.square(errors)).sum()), {"q": values, "td_error": error}

    def _policy_term(self, batch: Batch) -> tuple[float, Metrics]:
        """With the temperature's term."""
        sample, rows = _Sample(self._actor, batch.obs, batch.noise), len(batch.obs)
        passes = [critic.forward(sample.pair) for critic in self._critics]
        values = np.concatenate([value for _, value in passes])
        least, of_pair = values.argmin(0), np.empty_like(sample.pair)
        for i, (critic, (signals, _)) in enumerate(zip(self._critics, passes, strict=True)):
            own = np.flatnonzero(least == i)
            g = np.full((1, len(own)), -1 / rows, np.float32)
            of_pair[own] = critic.of_input([signal[own] for signal in signals], g)
        temperature, wanted = float(np.exp(self._log_temperature)), self.config.target_entropy
        sample.backward(of_pair[:, batch.obs.shape[1] :].T, temperature / rows)
        entropy = -float(sample.log_prob.mean())
        loss = -float(values.min(0).mean()) - temperature * entropy
        excess = entropy - (-self._model.action_size if wanted is None else wanted)
        self._of_log_temperature[...] = excess
        metrics = {"policy_loss": loss, "entropy": entropy, "temperature": temperature}
        return loss + float(self._log_temperature) * excess, metrics


class _Sample:
    """`SquashedGaussian.sample`, with a column for each row. `pair` is the critics' input."""

    def __init__(self, actor: Network, features: np.ndarray, noise: np.ndarray) -> None:
        self._actor = actor
        self._signals, mean, unbounded = actor.forward(features)
        log_std = np.minimum(np.maximum(unbounded, _LEAST_LOG_STD), _MOST_LOG_STD)
        self._free, self._spread = log_std == unbounded, np.exp(log_std) * noise
        x = mean + self._spread
        self._action, size = np.tanh(x), np.abs(x)
        varying = 2 * (size + np.log1p(np.exp(-2 * size))) - log_std - 0.5 * np.square(noise)
        self.log_prob = varying.sum(0) - len(x) * (0.5 * math.log(2 * math.pi) + 2 * math.log(2))
        self.pair = np.concatenate([features, self._action.T], 1)

    def backward(self, of_action: np.ndarray, of_log_prob: float) -> None:
        of_x = of_action * (1 - np.square(self._action)) + 2 * of_log_prob * self._action
        self._actor.backward(self._signals, of_x, (of_x * self._spread - of_log_prob) * self._free)


def _members(critics: Any, activation: str, *readers: Any) -> list[Network]:
    """`readers` give a parameter's values and, if it is trained, its gradient."""
    networks = []
    for i in range(critics.count):
        *hidden, head = (
            Layer(*[x for read in readers for x in (read(weight)[i], read(bias)[i, 0])])
            for weight, bias in zip(critics.weights, critics.biases, strict=True)
        )
        networks.append(Network(hidden, [head], activation))
    return networks

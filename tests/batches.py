"""Random batches and small models, for a Learner on its own."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from asyncrl import ActorCritic, Batch
from asyncrl.models.config import ModelConfig

OBSERVATIONS = Box(-9, 9, (4,))


def ppo_model(**settings):
    return ActorCritic(OBSERVATIONS, Discrete(2), ModelConfig(**{"hidden": [8, 8]} | settings))


def fragments(seed=0, shape=(8, 4), state_size=0):
    random = np.random.default_rng(seed)
    batch = Batch(
        obs=random.normal(size=(*shape, 4)).astype("f"),
        next_obs=random.normal(size=(*shape, 4)).astype("f"),
        action=random.integers(2, size=shape),
        log_prob=np.full(shape, -0.7, "f"),
        reward=random.normal(size=shape).astype("f"),
        terminated=random.random(shape) < 0.1,
        truncated=random.random(shape) < 0.1,
    )
    if state_size:
        batch.state = random.normal(size=(*shape, state_size)).astype("f")
        batch.next_state = np.roll(batch.state, -1, 0)
    return batch


def transitions(seed=0, shape=(3, 16), discrete=False):
    batch, random = fragments(seed, shape), np.random.default_rng(seed)
    batch.discount = 0.9 * (~batch.terminated).astype("f")
    batch.id = np.arange(batch.reward.size).reshape(shape)
    if not discrete:
        batch.action = random.uniform(-1, 1, (*shape, 2)).astype("f")
    return batch


def learner_and_batches(algorithm, device="cpu", width=16, rows=16, **model):
    """A shipped algorithm, and a function from a seed to a batch for it."""
    if not hasattr(algorithm.Config, "learning_starts"):
        network = ppo_model(**model)
        config = {"minibatch_size": 16, "epochs": 2} if hasattr(algorithm.Config, "epochs") else {}
        learner = algorithm(network, config, device)
        return learner, lambda seed: fragments(seed, state_size=network.state_size)
    discrete = algorithm.Model.needs(Discrete(2)) is None
    config = algorithm.Config(target_every=2, tau=0.1)
    space = Discrete(2) if discrete else Box(-1, 1, (2,))
    network = algorithm.Model(OBSERVATIONS, space, ModelConfig([width] * 2, **model), config)
    return algorithm(network, config, device), lambda seed: transitions(seed, (3, rows), discrete)

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import asyncrl
from asyncrl.data import stack
from asyncrl.models.config import ModelConfig
from tests.probes import algorithm_named

VECTOR, FORCE = Box(5, 9, (3,)), Box(np.float32([0, -3]), np.float32([10, -1]))
IMAGE, FRAMES = Box(0, 255, (36, 36, 3), np.uint8), Box(0, 255, (4, 36, 40), np.uint8)
EVERY_KIND = Dict(
    cell=Discrete(4, start=2),
    grid=MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 0]]),
    pair=Tuple([MultiBinary([2, 2]), Box(0, 9, (2,), np.float64)]),
    scalar=Box(-np.inf, np.inf, ()),
    whole=Box(-3, 3, (2,), np.int16),
)


def random_policy(algo, obs_space, action_space, masked=False, **config):
    """Its weights are large and its statistics have moved, so that its actions vary."""
    torch.manual_seed(0)
    cls = algorithm_named(algo) if isinstance(algo, str) else algo
    settings = [cls.Config()] if issubclass(cls.Model, asyncrl.OffPolicyModel) else []
    model = cls.Model(obs_space, action_space, ModelConfig(hidden=[16], **config), *settings)
    obs_space.seed(0)
    rows = asyncrl.Batch(obs=stack([obs_space.sample() for _ in range(8)]))
    model.preprocess.update(rows.map(torch.from_numpy).obs)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data.normal_(0, weight.shape[1] ** -0.5)
    return asyncrl.Policy(model.eval(), masked)

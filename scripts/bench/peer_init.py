"""PPO's usual initialisation, for the peers that leave it to the user."""

import math

from torch import nn


def initialise(actor: nn.Module, critic: nn.Module) -> None:
    """Orthogonal weights, with a last layer that makes the first policy nearly uniform."""
    for network, last_gain in ((actor, 0.01), (critic, 1.0)):
        layers = [x for x in network.modules() if isinstance(x, nn.Linear | nn.Conv2d)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)

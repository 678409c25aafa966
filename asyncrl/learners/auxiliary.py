"""A network that a Learner trains beside a model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.attributes import load_optimizer, settings_of
from asyncrl.data import Batch
from asyncrl.learners.adam import Adam
from asyncrl.learners.optimizers import Optimizer


class Auxiliary(nn.Module):
    """It has its own loss and optimiser, and takes a step with each of its model's.

    It is saved, and shared among a group's ranks. Actors never get it.
    """

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The number to minimise, given the model's minibatch as rows."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(model, batch).")

    def make_optimizer(self, lr: float) -> Optimizer:
        """Any `torch.optim` optimiser. `lr` is `algo.lr`, and `algo.lr_schedule` applies."""
        return Adam(self.parameters(), lr)


class Auxiliaries:
    """Those of one module, with their optimisers."""

    def __init__(self, networks: Mapping[str, Auxiliary], lr: float, device: torch.device) -> None:
        self.networks: Any = nn.ModuleDict(networks).to(device)
        self.optimizers = {name: network.make_optimizer(lr) for name, network in networks.items()}
        self._settings = {name: settings_of(each) for name, each in self.optimizers.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                "weights": dict(self.networks[name].state_dict()),
                "optimizer": optimizer.state_dict(),
                "settings": self._settings[name],
            }
            for name, optimizer in self.optimizers.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.optimizers.keys() & state.keys():
            saved, now = state[name], self._settings[name]
            self.networks[name].load_state_dict(saved["weights"])
            load_optimizer(self.optimizers[name], saved["optimizer"], saved["settings"], now)

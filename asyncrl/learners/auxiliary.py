"""Networks that users add for a Learner to train beside its model, such as a curiosity model."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from asyncrl.attributes import load_optimizer, settings_of
from asyncrl.data import Batch, Nest
from asyncrl.errors import ConfigError
from asyncrl.learners.adam import Adam
from asyncrl.learners.optimizers import Optimizer, parameters_of


class Auxiliary(nn.Module):
    """A network with its own loss and optimiser, which steps whenever its model's optimiser does.

    Its loss trains nothing else, and no other loss trains it, even if one uses the other's output.
    It is saved, and shared among a group's ranks. Actors never get it.
    """

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The number to minimise. The minibatch's time and batch axes are merged into one."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(model, batch).")

    def make_optimizer(self, lr: float) -> Optimizer:
        """Any `torch.optim` optimiser. `lr` is `algo.lr`, and `algo.lr_schedule` applies."""
        return Adam(self.parameters(), lr)


class Auxiliaries:
    """The auxiliary networks of one model, with their optimisers."""

    def __init__(
        self, networks: Mapping[str, Auxiliary], model: nn.Module, lr: float, device: torch.device
    ) -> None:
        self.networks: Any = nn.ModuleDict(networks).to(device)
        self.optimizers = {name: network.make_optimizer(lr) for name, network in networks.items()}
        self._settings = {name: settings_of(each) for name, each in self.optimizers.items()}
        self._check_apart(model)

    def state_dict(self) -> dict[str, Nest]:
        return {
            name: {
                "weights": dict(self.networks[name].state_dict()),
                "optimizer": optimizer.state_dict(),
                "settings": self._settings[name],
            }
            for name, optimizer in self.optimizers.items()
        }

    def load_state_dict(self, state: dict[str, Nest]) -> None:
        for name in sorted(self.optimizers.keys() ^ state.keys()):
            fate = "is no longer made, so it is left out" if name in state else "starts untrained"
            warnings.warn(f"Unlike in the checkpoint, the auxiliary {name} {fate}.", stacklevel=1)
        for name in self.optimizers.keys() & state.keys():
            saved, now = state[name], self._settings[name]
            self.networks[name].load_state_dict(saved["weights"])
            load_optimizer(self.optimizers[name], saved["optimizer"], saved["settings"], now)

    def _check_apart(self, model: nn.Module) -> None:
        owners = {id(x): f"the model's {name}" for name, x in model.named_parameters()}
        for name, optimizer in self.optimizers.items():
            learning = [x for x in parameters_of(optimizer) if x.requires_grad]
            if shared := [owners[id(x)] for x in learning if id(x) in owners]:
                raise ConfigError(
                    f"The optimiser of the auxiliary {name} holds {shared[0]}, but an Auxiliary "
                    "trains only weights of its own. Use the model that its loss is given, or "
                    "leave those weights out in its make_optimizer. To train the model by another "
                    "term, add that term to the Learner's loss."
                )
            owners |= {id(x): f"a weight of the auxiliary {name}" for x in learning}


def backward_apart(
    loss: Tensor, own_losses: list[tuple[Tensor, Optimizer]], auxiliaries: list[Auxiliaries]
) -> None:
    """Give each auxiliary the gradients of its own loss, and all other weights those of `loss`."""
    found = []
    for own, optimizer in own_losses:
        parameters = [x for x in parameters_of(optimizer) if x.requires_grad]
        if own.requires_grad and parameters:
            # The losses may share a part of their graphs.
            gradients = torch.autograd.grad(own, parameters, retain_graph=True, allow_unused=True)
            found += list(zip(parameters, gradients, strict=True))
    if loss.requires_grad or not found:
        loss.backward()
    for each in auxiliaries:
        for parameter in parameters_of(*each.optimizers.values()):
            parameter.grad = None
    for parameter, gradient in found:
        if gradient is not None:
            # Fused optimisers need the layout of the parameter, as `backward` would give it.
            gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient

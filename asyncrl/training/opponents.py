"""Finds the modules that a Learner has added during a run, for checkpoints and for actors."""

from collections.abc import Mapping

from torch import nn

from asyncrl.actors.publication import Listing
from asyncrl.actors.spec import ActorSpec
from asyncrl.models.shared_weights import Weights
from asyncrl.runs import digests


def list_copies(spec: ActorSpec, modules: Mapping[str, nn.Module]) -> dict[str, str]:
    """The added modules that a resume can build, each with the policy whose form it has."""
    forms = {name: _form(module) for name, module in modules.items()}
    own = [name for name in spec.models if name in forms]
    return {
        name: like
        for name in forms
        for like in reversed(own)
        if name not in spec.models and forms[name] == forms[like]
    }


def _form(module: nn.Module) -> object:
    shapes = {name: getattr(x, "shape", None) for name, x in module.state_dict().items()}
    return [type(layer) for layer in module.modules()], shapes


def list_opponents(
    spec: ActorSpec, modules: Mapping[str, nn.Module], weights: Mapping[str, Weights]
) -> Listing:
    """An added module is an opponent if it has the class and the spaces of a policy of the run."""
    listing = {}
    for name, module in modules.items() if spec.source.agents else ():
        for like, model in () if name in spec.models else spec.models.items():
            if type(module) is model.cls and model.spaces == (
                module.observation_space,
                module.action_space,
            ):
                listing[name] = like, digests.of({name: weights[name]})
                break
    return listing

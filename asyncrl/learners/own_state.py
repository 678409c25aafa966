"""Saves, for a Learner's checkpoints, the attributes that a subclass or callback has changed."""

import functools
from typing import Any

from torch import nn

from asyncrl.attributes import Attributes
from asyncrl.attributes.kinds import home_of
from asyncrl.attributes.views import ClassState, NetworkState
from asyncrl.data import Nest
from asyncrl.launch.child import is_a_part
from asyncrl.learners.optimizers import Several

_FORMAT = 2


class OwnState:
    """The attributes of a subclass and of its networks, and weights that were frozen by hand."""

    def __init__(self, learner: Any, left_out: frozenset[str]) -> None:
        """`learner` must be as its constructor left it."""
        cls, self._learner = type(learner), learner
        self._trusted = home_of(cls) != "asyncrl"
        given = functools.partial(parts_of, learner)
        self.attributes = Attributes(
            learner, left_out, learner.device, given=given, trusted=self._trusted
        )
        self._class = ClassState(cls, self._given, learner.device, saved=is_a_part())
        self._networks: dict[str, NetworkState] = {}
        for path, network in self.attributes.networks().items():
            self._watch(path, network)
        self._saves_the_rest = home_of(cls.state_dict) != "asyncrl"
        self._first_learning: dict[str, dict[str, bool]] = {}
        for key in learner.modules:
            self.note_module(key)

    def note_module(self, key: str) -> None:
        self._first_learning[key] = self._learning(key)
        self._watch(f"modules[{key}]", self._learner.modules[key])
        self._watch(f"auxiliaries[{key}]", self._learner._auxiliaries[key].networks)

    def forget_module(self, key: str) -> None:
        del self._networks[f"modules[{key}]"], self._networks[f"auxiliaries[{key}]"]

    def load_pending(self) -> None:
        self.attributes.load_pending()

    def state_dict(self, digest: int) -> dict[str, Nest]:
        # A subclass with a `state_dict` of its own answers for what cannot be saved here.
        on_unsaved = (lambda message: None) if self._saves_the_rest else None
        learning = {
            key: dict(sorted(self._learning(key).items() - self._first_learning[key].items()))
            for key in self._learner.modules
        }
        networks = {
            name: entries
            for name, network in self._networks.items()
            if (entries := network.state_dict(acts=name.startswith("modules[")))
        }
        optional = {"networks": networks, "class": self._class.state_dict()}
        state = self.attributes.state_dict(on_unsaved) | {k: x for k, x in optional.items() if x}
        return state | {"config": digest, "format": _FORMAT, "requires_grad": learning}

    def load(self, state: dict[str, Nest], digest: int) -> None:
        if state.get("format", 1) == _FORMAT:  # An earlier one may lack what a subclass has loaded.
            self.attributes.reset()
            for key, model in self._learner.modules.items():
                flags = self._first_learning[key] | state["requires_grad"][key]
                for name, parameter in model.named_parameters():
                    parameter.requires_grad_(flags.get(name, parameter.requires_grad))
        # With other settings, a constant that the constructor made is meant to differ.
        constant = state["constant"] if state["config"] == digest else {}
        self.attributes.load(state["changed"], constant)
        self._class.load(state.get("class", {}))
        for name, network in self._networks.items():
            network.load(state.get("networks", {}).get(name, {}))

    def _watch(self, name: str, network: nn.Module) -> None:
        device = self._learner.device
        self._networks[name] = NetworkState(name, network, self._given, device, self._trusted)

    def _given(self) -> dict[str, object]:
        return {"learner": self._learner} | parts_of(self._learner) | self.attributes.networks()

    def _learning(self, key: str) -> dict[str, bool]:
        return {k: x.requires_grad for k, x in self._learner.modules[key].named_parameters()}


def parts_of(learner: Any) -> dict[str, object]:
    """The objects that a Learner saves by itself, under names that a resumed Learner has too."""
    parts = {"config": learner.config, "modules": learner.modules, "optimizers": learner.optimizers}
    for key, model in learner.modules.items():
        optimizer, auxiliaries = learner.optimizers[key], learner._auxiliaries[key]
        parts |= {f"modules[{key}]": model, f"optimizers[{key}]": optimizer}
        for number, each in enumerate(optimizer.each if isinstance(optimizer, Several) else ()):
            parts[f"optimizers[{key}][{number}]"] = each
        parts[f"auxiliaries[{key}]"] = auxiliaries.networks
        parts |= {f"optimizers[{key}][{name}]": x for name, x in auxiliaries.optimizers.items()}
    return parts | {f"targets[{key}]": x for key, x in getattr(learner, "targets", {}).items()}

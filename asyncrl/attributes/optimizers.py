"""Loads an optimiser's state for a Learner, so that a setting changed on resume takes effect."""

from typing import Any, Protocol

from asyncrl.attributes.kinds import PLAIN
from asyncrl.data import Nest

Groups = list[dict[str, Any]]
"""An optimiser's settings by name, for each of its groups of parameters."""


class Optimizer(Protocol):
    """The part of `torch.optim.Optimizer` that a Learner uses."""

    @property
    def param_groups(self) -> Groups: ...

    def step(self) -> object: ...

    def zero_grad(self) -> None: ...

    def state_dict(self) -> dict[str, Nest]: ...

    def load_state_dict(self, state: dict[str, Nest], /) -> None: ...


def settings_of(optimizer: Optimizer) -> Groups:
    """The plain settings of each group, with the rate that it had before any scheduler ran."""
    return [
        {key: x for key, x in group.items() if isinstance(x, (*PLAIN, tuple))}
        | {"lr": float(group["initial_lr" if "initial_lr" in group else "lr"])}
        for group in optimizer.param_groups
    ]


def load_optimizer(optimizer: Optimizer, state: Nest, before: Groups | None, now: Groups) -> None:
    """Load `state`, and then apply each setting that differs between `before` and `now`. A rate
    that a scheduler has lowered keeps its share of the initial rate."""
    optimizer.load_state_dict(state)
    for group, old, new in zip(optimizer.param_groups, before or now, now, strict=True):
        share = group["lr"] / old["lr"] if before and old["lr"] else 1.0
        group.update({key: x for key, x in new.items() if old.get(key, x) != x})
        if not before or old["lr"] != new["lr"]:
            group["lr"] = new["lr"] * share

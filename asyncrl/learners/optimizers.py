"""Lets a Learner step several optimisers as one, with `algo.lr_schedule` on top of their rates."""

from collections.abc import Iterable

from torch import Tensor

from asyncrl.attributes.optimizers import Groups, Optimizer
from asyncrl.data import Nest
from asyncrl.learners.adam import Adam


class Several:
    """The optimisers of one module, as one."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.each = list(optimizers)

    @property
    def param_groups(self) -> Groups:
        return [group for optimizer in self.each for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self.each:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self.each:
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Nest]:
        return {"each": [optimizer.state_dict() for optimizer in self.each]}

    def load_state_dict(self, state: dict[str, Nest]) -> None:
        for optimizer, saved in zip(self.each, state["each"], strict=True):
            optimizer.load_state_dict(saved)


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def follow_rate(optimizers: list[Optimizer], first: float, now: float) -> float:
    """The factor for the optimisers' rates, after `config.lr` has changed from `first` to `now`.

    A factor leaves a torch scheduler its own rates, and keeps their proportions through a 0.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if not first:
        for group in groups:
            group["lr"] = now
        return 1.0
    set_by_hand = "initial_lr" not in groups[0] and groups[0]["lr"] == now
    return 1.0 if set_by_hand else float(now) / first


def schedule_adams(optimizer: Optimizer, factor: float) -> None:
    for each in optimizer.each if isinstance(optimizer, Several) else [optimizer]:
        if isinstance(each, Adam):
            each.scale_rate(factor)


def step_scheduled(optimizer: Optimizer, factor: float) -> None:
    """The rates are scaled for the step only, so that a torch scheduler finds its own."""
    if type(optimizer) is Adam:  # `schedule_adams` has already given it the factor.
        return optimizer.step()
    rates = [(group, group["lr"]) for group in optimizer.param_groups if factor != 1]
    for group, rate in rates:
        group["lr"] = rate * factor
    optimizer.step()
    for group, rate in rates:
        group["lr"] = rate

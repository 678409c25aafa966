"""Fused Adam without `torch.optim.Optimizer`, whose constructor spends seconds importing dynamo."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.adam import adam


class Optimizer(Protocol):
    """The part of `torch.optim.Optimizer` that a Learner uses."""

    param_groups: list[dict[str, Any]]

    def step(self) -> Any: ...

    def zero_grad(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class Adam:
    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float = 1e-5) -> None:
        self._parameters = list(parameters)
        self.param_groups: list[dict[str, Any]] = [{"params": self._parameters, "lr": lr}]
        self._eps = eps
        self._state = {
            "exp_avg": [torch.zeros_like(p) for p in self._parameters],
            "exp_avg_sq": [torch.zeros_like(p) for p in self._parameters],
            "step": [torch.zeros((), device=p.device) for p in self._parameters],
        }

    @torch.no_grad()
    def step(self) -> None:
        used = [i for i, p in enumerate(self._parameters) if p.grad is not None]
        parameters: list[Any] = [self._parameters[i] for i in used]
        means, squares, steps = ([each[i] for i in used] for each in self._state.values())
        adam(
            parameters,
            [p.grad for p in parameters],
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.param_groups[0]["lr"],
            weight_decay=0.0,
            eps=self._eps,
            maximize=False,
        )

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensors in self._state.items():
            for tensor, saved in zip(tensors, state[name], strict=True):
                tensor.copy_(saved)

"""Fused Adam without `torch.optim.Optimizer`, whose constructor spends seconds importing dynamo."""

import itertools
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor


class Optimizer(Protocol):
    """The part of `torch.optim.Optimizer` that a Learner uses."""

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...

    def step(self) -> Any: ...

    def zero_grad(self) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class Several:
    """The optimisers of one module, as one."""

    def __init__(self, optimizers: Iterable[Optimizer]) -> None:
        self.each = list(optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.each for group in optimizer.param_groups]

    def step(self) -> None:
        for optimizer in self.each:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self.each:
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return {"each": [optimizer.state_dict() for optimizer in self.each]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, saved in zip(self.each, state["each"], strict=True):
            optimizer.load_state_dict(saved)


class Adam:
    def __init__(self, parameters: Iterable[Tensor], lr: float, eps: float = 1e-5) -> None:
        self._parameters = list(parameters)
        self.param_groups: list[dict[str, Any]] = [{"params": self._parameters, "lr": lr}]
        self._eps = eps
        self._means = [torch.zeros_like(p) for p in self._parameters]
        self._squares = [torch.zeros_like(p) for p in self._parameters]
        self._steps = torch.zeros(len(self._parameters), device=self._parameters[0].device)
        self._each_step = list(self._steps)

    @torch.no_grad()
    def step(self) -> None:
        gradients: list[Any] = [parameter.grad for parameter in self._parameters]
        lists: list[Any] = [
            self._parameters,
            gradients,
            self._means,
            self._squares,
            self._each_step,
        ]
        if all(used := [gradient is not None for gradient in gradients]):
            self._steps.add_(1)
        else:
            self._steps.add_(torch.tensor(used, device=self._steps.device))
            lists = [list(itertools.compress(each, used)) for each in lists]
        parameters, gradients, means, squares, steps = lists
        # What torch.optim.Adam(fused=True) calls, after much sorting that one device does not need.
        torch._fused_adam_(
            parameters,
            gradients,
            means,
            squares,
            [],
            steps,
            lr=self.param_groups[0]["lr"],
            beta1=0.9,
            beta2=0.999,
            weight_decay=0.0,
            eps=self._eps,
            amsgrad=False,
            maximize=False,
        )

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"exp_avg": self._means, "exp_avg_sq": self._squares, "step": self._each_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensors in self.state_dict().items():
            for tensor, saved in zip(tensors, state[name], strict=True):
                tensor.copy_(saved)

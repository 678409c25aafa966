"""The Adam optimiser that Learners use by default. It is not a `torch.optim.Optimizer`, whose
constructor spends seconds importing dynamo, and whose step cannot be part of a compiled graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from asyncrl.attributes.optimizers import Groups
from asyncrl.data import Nest
from asyncrl.internals import foreach_add_, fused_adam_

_PLAIN = {"weight_decay": 0.0, "amsgrad": False, "maximize": False}


class Adam:
    def __init__(
        self, parameters: Iterable[Tensor], lr: float, eps: float = 1e-5, momentum: float = 0.9
    ) -> None:
        self._parameters = list(parameters)
        device = self._parameters[0].device
        self.param_groups: Groups = [{"params": self._parameters, "lr": lr}]
        self._rate = torch.full((), lr, device=device)  # A tensor changes without a new graph.
        self._eps, self._betas = eps, (momentum, 0.999)
        self._means = [p.new_zeros(()) for p in self._parameters]
        self._squares = [p.new_zeros(()) for p in self._parameters]
        self._idle = list(range(len(self._parameters)))
        """The parameters that have always been frozen. Each of their moments is a single 0."""
        self._make_moments(lambda i: self._parameters[i].requires_grad)
        self._steps = torch.zeros(len(self._parameters), device=device)
        self._each_step = list(self._steps)

    def scale_rate(self, factor: float) -> None:
        """Make the following steps use the group's rate times `factor`."""
        self._rate.fill_(self.param_groups[0]["lr"] * factor)

    @torch.no_grad()
    def step(self) -> None:
        used = [i for i, parameter in enumerate(self._parameters) if parameter.grad is not None]
        if torch.compiler.is_compiling():
            self._step_in_graph(used)
        else:
            self._make_moments(lambda i: self._parameters[i].grad is not None)
            self._step_fused(used)

    def zero_grad(self) -> None:
        self._make_moments(lambda i: self._parameters[i].requires_grad)  # Before a compiled step.
        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Nest]:
        return self._moments() | {"lr": self.param_groups[0]["lr"]}

    def load_state_dict(self, state: dict[str, Nest]) -> None:
        self.param_groups[0]["lr"] = state.get("lr", self.param_groups[0]["lr"])
        self._make_moments(lambda i: any(x.ndim for x in state["exp_avg"][i : i + 1]))
        for name, tensors in self._moments().items():
            for tensor, saved in zip(tensors, state[name], strict=True):
                tensor.copy_(saved)

    def _make_moments(self, is_needed: Callable[[int], bool]) -> None:
        for i in list(filter(is_needed, self._idle)):
            self._means[i] = torch.zeros_like(self._parameters[i])
            self._squares[i] = torch.zeros_like(self._parameters[i])
            self._idle.remove(i)

    def _moments(self) -> dict[str, list[Tensor]]:
        return {"exp_avg": self._means, "exp_avg_sq": self._squares, "step": self._each_step}

    def _step_fused(self, used: list[int]) -> None:
        """Call the kernel of `torch.optim.Adam(fused=True)` for the parameters numbered `used`."""
        parameters, means, squares, steps = (
            [each[i] for i in used]
            for each in (self._parameters, self._means, self._squares, self._each_step)
        )
        gradients = [parameter.grad for parameter in parameters]
        if len(used) == len(self._parameters):
            self._steps.add_(1)
        else:
            foreach_add_(steps, 1)
        options = {"beta1": self._betas[0], "beta2": self._betas[1], "eps": self._eps, **_PLAIN}
        fused_adam_(parameters, gradients, means, squares, [], steps, lr=self._rate, **options)

    def _step_in_graph(self, used: list[int]) -> None:
        """The same step as plain arithmetic, which the compiler fuses with what is around it."""
        # Not a tensor made from a list, which a CUDA graph could not copy from the host.
        numbers = torch.arange(len(self._parameters), device=self._steps.device)
        self._steps.add_(1 if len(used) == len(numbers) else sum(numbers == i for i in used))
        first, second = (1 - beta ** self._steps.double() for beta in self._betas)
        rates, scales = (self._rate / first).float(), second.rsqrt().float()
        # A strided view has the compiler store them, and not work them out for every element.
        rates, scales = (x.as_strided(x.shape, x.stride()) for x in (rates, scales))
        for i in used:
            parameter: Any = self._parameters[i]
            mean = self._means[i].lerp_(parameter.grad, 1 - self._betas[0])
            square = self._squares[i].lerp_(parameter.grad.square(), 1 - self._betas[1])
            parameter.sub_(rates[i] * mean / (square.sqrt() * scales[i] + self._eps))

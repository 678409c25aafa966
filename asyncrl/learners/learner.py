"""The update that every algorithm shares. An algorithm fills in the steps."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from asyncrl.data import Batch
from asyncrl.errors import suggest
from asyncrl.learners.adam import Adam, Optimizer
from asyncrl.models import ActorCritic
from asyncrl.settings import setting

DEFAULT_MODULE = "default"
"""The id of the only module, when there is one policy."""


class Learner:
    """Holds modules by id, and trains them on batches. It needs no servers.

    For each module, `update(batch)` does:

        batch = self.prepare(model, batch)
        for minibatch in self.minibatches(model, batch):
            self.loss(model, minibatch).backward()
            optimizer.step()
        self.finish(model, batch)

    `Config` holds an algorithm's settings, which are `self.config`. `Model` is its model's class.
    """

    @dataclass
    class Config:
        gamma: float = setting(0.99, "Discount.", ge=0, le=1)
        lr: float = setting(3e-4, "Learning rate.", ge=0)
        lr_schedule: Literal["constant", "linear"] = setting(
            "constant", "`linear` reaches 0 at `stop.steps`, or else at `stop.seconds`."
        )
        batch_size: int = setting(2048, "Env steps per batch.", ge=1)
        max_grad_norm: float | None = setting(0.5, "Each module's gradient is clipped to it.", gt=0)

    Model: ClassVar[Any] = ActorCritic
    defaults: ClassVar[dict[str, Any]] = {}
    """Settings outside `algo` that suit this algorithm. Presets and overrides win over them."""

    def __init_subclass__(cls) -> None:
        config, parent = cls.Config, super(cls, cls).Config  # type: ignore[misc]
        if not issubclass(config, parent):
            raise TypeError(f"{config.__qualname__} must be a subclass of {parent.__qualname__}.")
        if "__dataclass_fields__" not in vars(config):
            dataclass(config)
        typed = vars(config).get("__annotations__", {})
        for field in dataclasses.fields(config):
            if field.name in vars(config) and field.name not in typed:
                raise TypeError(
                    f"{config.__qualname__}.{field.name} has no type, so its value would be "
                    f"ignored. Write {field.name}: TYPE = VALUE."
                )

    def __init__(self, modules: Any, config: Any = None, device: str = "cpu") -> None:
        """`modules` is one model, or a dict of them by id."""
        named = modules if isinstance(modules, Mapping) else {DEFAULT_MODULE: modules}
        self.config: Any = config or self.Config()
        self.device = torch.device(device)
        self.modules: dict[str, Any] = {key: x.to(self.device) for key, x in named.items()}
        self.optimizers = {key: self.make_optimizer(x) for key, x in self.modules.items()}
        self.updates = 0
        """Optimiser steps so far."""
        self.progress = 0.0
        """From 0 at the start of the run to 1 at its end, for schedules."""
        self.module_id: str | None = None
        """The id of the module that is being worked on."""
        self._base_rates = {
            key: [group["lr"] for group in optimizer.param_groups]
            for key, optimizer in self.optimizers.items()
        }
        self._logged: defaultdict[str, list[Any]] = defaultdict(list)

    def make_optimizer(self, model: Any) -> Optimizer:
        """Any `torch.optim` optimiser will do. The schedule scales its learning rates."""
        return Adam(model.parameters(), self.config.lr)

    def prepare(self, model: Any, batch: Batch) -> Batch:
        """Add what the loss needs, once per batch. No gradients are recorded."""
        return batch

    def minibatches(self, model: Any, batch: Batch) -> Iterable[Batch]:
        """One for each optimiser step."""
        return [batch]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The number to minimise for one module."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(model, batch).")

    def joint_loss(self, batches: dict[str, Batch]) -> Tensor:
        """The number to minimise, given a minibatch for each module id that has one."""
        losses = [self.loss(model, batch) for _, model, batch in self._each(batches)]
        if odd := [x for x in losses if not (isinstance(x, Tensor) and x.numel() == 1)]:
            raise TypeError(f"A loss must return a tensor of one number, but gave {odd[0]!r:.80}.")
        return sum(losses[1:], losses[0])

    def finish(self, model: Any, batch: Batch) -> None:
        """Work after a batch's last optimiser step. No gradients are recorded."""

    def log(self, name: str, value: Tensor | float) -> None:
        """Report a metric. It is averaged over its elements and over the update."""
        prefix = f"{self.module_id}/" if self.module_id and len(self.modules) > 1 else ""
        mean: Any
        if isinstance(value, Tensor) and not value.is_cpu:
            mean = value.detach().float().mean()  # Left there: reading it would wait for the GPU.
        elif isinstance(value, Tensor) and not value.ndim:
            mean = value.item()
        else:
            array = np.asarray(value.detach().float() if isinstance(value, Tensor) else value)
            mean = array.sum() / array.size if array.size else math.nan
        self._logged[prefix + name].append(mean)

    def schedule(self, kind: str) -> float:
        """The factor on a setting now: 1 if `kind` is `constant`, and falling to 0 if `linear`."""
        return 1.0 - self.progress if kind == "linear" else 1.0

    def update(
        self, batches: Batch | Mapping[str, Batch], abort: Callable[[], bool] = lambda: False
    ) -> dict[str, float]:
        """Train on one `Batch`, or on one per module id, and give the logged metrics.

        Arrays may be numpy's. `abort` is asked after each optimiser step.
        """
        self._logged.clear()
        given = self._tensors(batches)
        with torch.no_grad():
            prepared = {
                key: self.prepare(model, self._normalize(model, batch))
                for key, model, batch in self._each(given)
            }
        self._set_learning_rates()
        sources = {key: iter(self.minibatches(x, batch)) for key, x, batch in self._each(prepared)}
        while minibatches := {
            key: minibatch
            for key, _, source in self._each(sources)
            if (minibatch := next(source, None)) is not None
        }:
            self._step(minibatches)
            if abort():
                break
        with torch.no_grad():
            for _, model, batch in self._each(prepared):
                self.finish(model, batch)
            for _, model, batch in self._each(given):
                self._track(model, batch)
        metrics = {name: float(sum(x) / len(x)) for name, x in self._logged.items()}
        self._check_finite(metrics)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Everything that `resume` needs. A subclass adds its own keys."""
        return {
            "modules": {key: dict(model.state_dict()) for key, model in self.modules.items()},
            "optimizers": {key: each.state_dict() for key, each in self.optimizers.items()},
            "updates": self.updates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, model in self.modules.items():
            model.load_state_dict(state["modules"][key])
            self.optimizers[key].load_state_dict(state["optimizers"][key])
        self.updates = state["updates"]

    def _normalize(self, model: Any, batch: Batch) -> Batch:
        return Batch(batch)

    def _track(self, model: Any, batch: Batch) -> None:
        """After the update, so that a batch is read with the same statistics in all its epochs."""
        model.preprocess.update(batch.obs)

    def _each(self, by_id: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        for self.module_id, value in by_id.items():
            yield self.module_id, self.modules[self.module_id], value
        self.module_id = None

    def _tensors(self, batches: Batch | Mapping[str, Batch]) -> dict[str, Batch]:
        by_id = {DEFAULT_MODULE: batches} if isinstance(batches, Batch) else batches
        for key in by_id:
            if key not in self.modules:
                raise ValueError(
                    f"There is no module {key!r} to train. Pass a Batch, or a dict of them by "
                    f"module id. {suggest(key, self.modules)}"
                )
        return {
            key: Batch(batch).map(lambda array: torch.as_tensor(array, device=self.device))
            for key, batch in by_id.items()
        }

    def _set_learning_rates(self) -> None:
        factor = self.schedule(self.config.lr_schedule)
        for key, rates in self._base_rates.items():
            for group, rate in zip(self.optimizers[key].param_groups, rates, strict=True):
                group["lr"] = rate * factor
        self.log("lr", self.config.lr * factor)

    def _step(self, minibatches: dict[str, Batch]) -> None:
        loss = self.joint_loss(minibatches)
        self.log("loss", loss)
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()
        loss.backward()
        for _, _, optimizer in self._each(self.optimizers):
            groups = optimizer.param_groups
            gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
            if gradients:
                self._clip(gradients)
                optimizer.step()
        self.updates += 1

    def _clip(self, gradients: list[Tensor]) -> None:
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        self.log("grad_norm", norm)
        limit = self.config.max_grad_norm
        if limit and not (norm.is_cpu and norm.item() <= limit):
            torch._foreach_mul_(gradients, limit / norm.clamp_min(limit))

    def _check_finite(self, metrics: dict[str, float]) -> None:
        norms = torch._foreach_norm([p.data for x in self.modules.values() for p in x.parameters()])
        if not (math.isfinite(metrics.get("loss", 0)) and torch.stack(norms).isfinite().all()):
            odd = [f"{name}={x}" for name, x in metrics.items() if not math.isfinite(x)]
            raise FloatingPointError(
                f"Training diverged by update {self.updates}: {', '.join(odd) or 'NaN weights'}. "
                "Check the loss for a division by 0 or a log of 0, or lower algo.lr."
            )

"""The update that every algorithm shares. An algorithm fills in the steps."""

import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from asyncrl.attributes import load_optimizer, settings_of
from asyncrl.compute import devices
from asyncrl.compute.compiled import Compiled
from asyncrl.compute.precision import Precision, computing_in, resolve_precision
from asyncrl.compute.transfers import download_shared, true_rows, upload, upload_batch
from asyncrl.data import DEFAULT_MODULE, Batch, leaves
from asyncrl.errors import suggest
from asyncrl.internals import foreach_mul_, foreach_norm
from asyncrl.lazy import Deferred, LazyBatch, as_stored
from asyncrl.learners.adam import Adam
from asyncrl.learners.auxiliary import Auxiliaries, Auxiliary, backward_apart
from asyncrl.learners.changed_settings import ChangedSettings
from asyncrl.learners.metrics import Metrics, Row
from asyncrl.learners.optimizers import (
    Optimizer,
    Several,
    follow_rate,
    parameters_of,
    schedule_adams,
    step_scheduled,
)
from asyncrl.learners.own_state import OwnState
from asyncrl.learners.running_return import REWARD_FIELDS, RunningReturn
from asyncrl.learners.solo import Solo, size_of
from asyncrl.models import ActorCritic, Model
from asyncrl.models.modes import in_mode
from asyncrl.rpc.services import Services
from asyncrl.settings import build, declared_fields, setting

_WEIGHTS, _ZERO = "norms of the weights", torch.zeros(())
"""The weights' norms come back with the metrics, so that looking for a NaN costs no wait."""


def as_given(batches: dict[str, Any]) -> Any:
    """A subclass's `update` gets a plain Batch when there is one policy."""
    return batches[DEFAULT_MODULE] if list(batches) == [DEFAULT_MODULE] else batches


def has_bonus(algorithm: type["Learner[Any, Any]"]) -> bool:
    return algorithm.reward_bonus is not Learner.reward_bonus


def _norms(tensors: list[Tensor]) -> Tensor:
    if torch.compiler.is_compiling():  # It fuses these, and would call back for the foreach.
        return torch.stack([torch.linalg.vector_norm(x) for x in tensors])
    return torch.stack(foreach_norm(tensors))


def _has_rows(batch: Batch | None) -> bool:
    made = (x for _, x in leaves(as_stored(batch or Batch())) if not isinstance(x, Deferred))
    return 0 not in np.shape(next(made, ()))[:2]


C = TypeVar("C", bound="Learner.Config", default="Learner.Config")
M = TypeVar("M", bound=nn.Module, default=Any)


class Learner(Generic[C, M]):
    """Holds modules by id, and trains them on batches. It needs no servers.

    For each module, `update(batch)` does:

        batch.reward += self.reward_bonus(model, batch)
        batch.reward *= model.reward_scale  # With algo.normalize_reward.
        batch = self.prepare(model, batch)
        for minibatch in self.minibatches(model, batch):
            self.loss(model, minibatch).backward()
            self.process_gradients(model, gradients)
            optimizer.step()
            self.after_step(model)
        self.finish(model, batch)

    `Config` holds an algorithm's settings, which are `self.config`. `Model` is its model's class.
    Name them in the base, as in `PPO["MyPPO.Config", MyModel]`, and an editor completes them.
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
    """Settings outside `algo` that suit this algorithm. Overrides win over them."""
    Family: ClassVar[Any] = None
    """A subclass of `asyncrl.Family`, if the batches come from a source of your own."""
    services: Mapping[str, Any] = Services()
    """The handles of the run's Remotes. A call blocks, and gives its result with no `await`."""
    _scales_rewards = False
    _measures_updates = True
    """Whether the normalisers learn from the batches of `update`."""
    _inner_names: frozenset[str] = frozenset()
    """The attributes that are not a subclass's own."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        config, parent = cls.Config, super(cls, cls).Config  # type: ignore[misc]
        if not issubclass(config, parent):
            raise TypeError(f"{config.__qualname__} must be a subclass of {parent.__qualname__}.")
        if "__dataclass_fields__" not in vars(config):
            dataclass(config)
        typed = declared_fields(config)
        for field in dataclasses.fields(config):
            if field.name in vars(config) and field.name not in typed:
                raise TypeError(
                    f"{config.__qualname__}.{field.name} has no type, so its value would be "
                    f"ignored. Write {field.name}: TYPE = VALUE."
                )

    def __init__(
        self,
        modules: M | Mapping[str, M],
        config: C | Mapping[str, Any] | None = None,
        device: str = "cpu",
    ) -> None:
        """`modules` is one model, or a dict of them by id."""
        named = modules if isinstance(modules, Mapping) else {DEFAULT_MODULE: modules}
        earlier = set(vars(self))
        if config is None or isinstance(config, Mapping):
            config = cast(C, build(self.Config, config or {}, "config"))
        self.config: C = config
        self.device = torch.device(device)
        self.modules: dict[str, M] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.frozen: set[str] = set()
        self._trained: list[str] = []
        """The ids that are not frozen. A compiled step reads only these, so it ignores the rest."""
        self._several = False
        self._auxiliaries: dict[str, Auxiliaries] = {}
        self.updates = 0
        """Optimiser steps so far."""
        self.progress = 0.0
        """From 0 at the start of the run to 1 at its end, for schedules."""
        self.module_id: str | None = None
        """The id of the module that is being worked on."""
        self._running_returns: dict[str | None, RunningReturn] = {}
        self._first_settings: dict[str, list[dict[str, Any]]] = {}
        """The settings that each module's optimiser was made with."""
        self._first_rates: dict[str, float] = {}
        """The value of `config.lr` when each module's optimisers were made."""
        self._rate_factors: dict[str, float] = {}
        self._changed_settings = ChangedSettings(config)
        self._attributes: OwnState | None = None
        self._metrics = Metrics(self.device)
        self._precision = resolve_precision("auto", self.device.type)
        self._compiled: Compiled | None = None
        self._read: set[str] = set()
        """The fields of minibatches that a step has read."""
        self._ranks = Solo()
        self._shares: dict[Any, float] = {}
        """This rank's part of each module's batch."""
        self._inner_names |= vars(self).keys() - earlier | {"_inner_names", "services"}
        for key, model in named.items():
            self._attach(key, model)

    def accelerate(
        self, compile: bool = True, precision: Precision = "auto", branches: bool = False
    ) -> None:
        """Have torch compile the train step, and choose the precision of forward passes.

        With `branches`, a CPU runs the independent losses of a compiled step on two threads.
        """
        self._precision = resolve_precision(precision, self.device.type)
        step = Compiled(
            self._train_step,
            "The train step",
            lambda: [self, *self.modules.values()],
            branches and self.device.type == "cpu",
        )
        self._compiled = step if compile else None

    def compile_status(self) -> tuple[bool, float]:
        """Whether most train steps have run compiled, and the seconds spent on compiling."""
        return (self._compiled.in_use, self._compiled.seconds) if self._compiled else (False, 0.0)

    def replays_cuda_graphs(self) -> bool:
        """Whether most train steps have replayed a CUDA graph."""
        return bool(self._compiled and self._compiled.replays)

    def abandon_compiling(self) -> bool:
        """Call it from another thread. If it is true, the update in hand fails harmlessly."""
        return bool(self._compiled and self._compiled.abandon())

    def make_optimizer(self, model: M) -> Optimizer | Sequence[Optimizer]:
        """Any `torch.optim` optimiser, or a list of them.

        `algo.lr_schedule` multiplies their rates, on top of any torch scheduler that you step. So
        does a later change to `self.config.lr`.
        """
        return Adam(model.parameters(), self.config.lr)

    def make_auxiliaries(self, model: M) -> Mapping[str, Auxiliary]:
        """Networks with losses of their own, by name. They are then `self.auxiliaries`."""
        return {}

    @property
    def auxiliaries(self) -> Any:
        """The auxiliary networks of the module that is being worked on."""
        return self._auxiliaries[self.module_id or next(iter(self._auxiliaries))].networks

    def reward_bonus(self, model: M, batch: Batch) -> Tensor | None:
        """What to add to the raw reward of each of these rows, before any scaling.

        It may be asked twice about a step, so it should change nothing.
        """
        return None

    def measure_rewards(self, model: Any, steps: Batch) -> None:
        """Give `model.returns` the discounted sums of new `[time, batch]` steps' rewards.

        With `algo.normalize_reward`, `model.reward_scale` follows from those sums.
        """
        if not self._scales_rewards:
            return
        running = self._running_returns[self.module_id]
        running.gamma = self.config.gamma
        if not vars(self.config)["normalize_reward"]:
            model.returns.count.zero_()  # The weights may come from a run that did normalise.
        elif len(returns := running(steps)):
            model.returns.update(upload(returns, self.device))

    def prepare(self, model: M, batch: Batch) -> Batch:
        """Add what the loss needs, once per batch. No gradients are recorded."""
        return batch

    def minibatches(self, model: M, batch: Batch) -> Iterable[Batch]:
        """Give one minibatch for each optimiser step."""
        return [batch]

    def loss(self, model: M, batch: Batch) -> Tensor:
        """The number to minimise for one module."""
        raise NotImplementedError(f"{type(self).__name__} must define loss(model, batch).")

    def joint_loss(self, batches: dict[str, Batch]) -> Tensor:
        """The number to minimise, given a minibatch for each module id that has one."""
        losses = [self.loss(model, batch) for _, model, batch in self._each(batches)]
        if odd := [x for x in losses if not (isinstance(x, Tensor) and x.numel() == 1)]:
            raise TypeError(f"A loss must return a tensor of one number, but gave {odd[0]!r:.80}.")
        if self._several:
            for _, _, loss in self._each(dict(zip(batches, losses, strict=True))):
                self.log("loss", loss)
        return sum(losses[1:], losses[0])

    def process_gradients(self, model: M, gradients: list[Tensor]) -> None:
        """Change them in place before each step. In a group they are already the average."""
        norm = torch.linalg.vector_norm(_norms(gradients))
        self.log("grad_norm", norm)
        if limit := self.config.max_grad_norm:
            foreach_mul_(gradients, limit / norm.clamp_min(limit))

    def after_step(self, model: M) -> None:
        """Change weights in place after each optimiser step. No gradients are recorded."""

    def shard_axis(self, batch: Batch) -> int:
        """Where a group splits a batch: between the columns of `[time, batch]`, or between rows."""
        return max(batch.reward.ndim - 1, 0) if "reward" in batch else 0

    def finish(self, model: M, batch: Batch) -> None:
        """Work after a batch's last optimiser step. No gradients are recorded."""

    def log(self, name: str, value: Tensor | float) -> None:
        """Report a metric. It is averaged over its elements and over the update."""
        prefix = f"{self.module_id}/" if self.module_id and self._several else ""
        self._metrics.log(prefix + name, value)

    def schedule(self, kind: str) -> float:
        """The factor on a setting now: 1 if `kind` is `constant`, and falling to 0 if `linear`."""
        return 1.0 - self.progress if kind == "linear" else 1.0

    def update(
        self, batches: Batch | Mapping[str, Batch], abort: Callable[[], bool] = lambda: False
    ) -> dict[str, float]:
        """Train on one `Batch`, or on one per module id, and give the logged metrics.

        Arrays may be numpy's. `abort` is asked after each optimiser step.
        """
        self._metrics.clear()
        self._own_attributes()
        self._note_modules()
        models = [self.modules[key] for key in self._trained]
        frozen = [part for x in models if isinstance(x, Model) for part in x.frozen_parts()]
        with devices.using(self.device, self._precision), in_mode(False, *frozen):
            self._update(self._tensors(batches), abort)
            weights = [p.data for model in models for p in model.parameters() if p.requires_grad]
            self._metrics.log(_WEIGHTS, _norms(weights or [_ZERO]))
            metrics = self._metrics.means()
        if not math.isfinite(metrics.pop(_WEIGHTS) + metrics.get("loss", 0)):
            odd = [f"{name}={x}" for name, x in metrics.items() if not math.isfinite(x)]
            raise FloatingPointError(
                f"Training diverged by update {self.updates}: {', '.join(odd) or 'NaN weights'}. "
                "Check the loss for a division by 0 or a log of 0, or lower algo.lr."
            )
        return metrics

    def add_module(self, module_id: str, model: M) -> None:
        if module_id in self.modules:
            raise ValueError(f"There is already a module {module_id!r}. Use replace_module.")
        self._attach(module_id, model)

    def replace_module(self, module_id: str, model: M) -> None:
        """The new model starts with a new optimiser."""
        self._attach(self._known(module_id), model)
        if module_id in self.frozen:
            model.eval()

    def freeze_module(self, module_id: str, frozen: bool = True) -> None:
        """A loss can still use a frozen module, but its weights and statistics stay as they are."""
        self.modules[self._known(module_id)].train(not frozen)
        (self.frozen.add if frozen else self.frozen.discard)(module_id)

    def remove_module(self, module_id: str) -> None:
        self._detach(self._known(module_id))

    def get_weights(self) -> dict[str, dict[str, Tensor]]:
        """Copies of the weights on the CPU, by module id."""
        return {
            key: download_shared(model.state_dict(keep_vars=True))
            for key, model in self.modules.items()
        }

    def set_weights(self, weights: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Replace the weights of the modules that are named."""
        for key in map(self._known, weights):
            self._check_shapes(key, weights[key])
        for key in weights:
            self.modules[key].load_state_dict(weights[key])

    def state_dict(self) -> dict[str, Any]:
        """Everything that `resume` needs, with whatever a subclass holds in its attributes."""
        optional = {
            "frozen": sorted(self.frozen),
            "settings": self._changed_settings.state_dict(self.config),
        }
        return {
            "modules": {key: dict(model.state_dict()) for key, model in self.modules.items()},
            "optimizers": {key: each.state_dict() for key, each in self.optimizers.items()},
            "optimizer_settings": self._first_settings,
            "auxiliaries": {key: each.state_dict() for key, each in self._auxiliaries.items()},
            "updates": self.updates,
            "attributes": self._own_attributes().state_dict(self._changed_settings.digest()),
        } | {name: x for name, x in optional.items() if x}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if missing := self.modules.keys() - state["modules"].keys():
            raise ValueError(f"The state has no module {min(missing)!r}. Remove that one first.")
        for key in self.modules:
            self._check_shapes(key, state["modules"][key])
        for key in state["modules"].keys() - self.modules.keys():
            warnings.warn(
                f"The saved module {key!r} is left out, because the Learner has none with that id. "
                "To keep it, add it in the Learner's __init__.",
                stacklevel=1,
            )
        self._changed_settings.load(self.config, state.get("settings", {}))
        if own := state.get("attributes"):
            self._own_attributes().load(own, self._changed_settings.digest())
        for key, model in self.modules.items():
            model.load_state_dict(state["modules"][key])
            before, now = state.get("optimizer_settings", {}).get(key), self._first_settings[key]
            load_optimizer(self.optimizers[key], state["optimizers"][key], before, now)
            self._auxiliaries[key].load_state_dict(state.get("auxiliaries", {}).get(key, {}))
            if (key in self.frozen) != (frozen := key in state.get("frozen", ())):
                self.freeze_module(key, frozen)
        self.updates = state["updates"]

    def _weights_to_read(self) -> dict[str, dict[str, Tensor]]:
        """What `get_weights` gives, but not copied if they are on the CPU already."""
        if self.device.type != "cpu" or type(self).get_weights is not Learner.get_weights:
            return self.get_weights()
        return {key: model.state_dict(keep_vars=True) for key, model in self.modules.items()}

    def _attach(self, key: str, model: M) -> None:
        earlier, self.module_id = self.module_id, key
        made = self.make_optimizer(model.to(self.device))
        self._auxiliaries[key] = Auxiliaries(
            self.make_auxiliaries(model), model, self.config.lr, self.device
        )
        self.module_id, self.modules[key] = earlier, model
        self.optimizers[key] = Several(made) if isinstance(made, Sequence) else made
        self._running_returns[key] = RunningReturn(self.config.gamma)
        self._first_settings[key] = settings_of(self.optimizers[key])
        self._first_rates[key], self._rate_factors[key] = self.config.lr, 1.0
        if self._attributes:
            self._attributes.note_module(key)
        self._note_modules()

    def _note_modules(self) -> None:
        self._trained = [key for key in self.modules if key not in self.frozen]
        self._several = len(self.modules) > 1

    def _optimizers_of(self, key: str) -> list[Optimizer]:
        return [self.optimizers[key], *self._auxiliaries[key].optimizers.values()]

    def _own_attributes(self) -> OwnState:
        """Made at the first use, when a subclass's constructor has ended."""
        self._attributes = self._attributes or OwnState(self, self._inner_names)
        return self._attributes

    def _detach(self, key: str) -> None:
        del self.modules[key], self.optimizers[key], self._first_settings[key]
        del self._auxiliaries[key]
        self.frozen.discard(key)
        if self._attributes:
            self._attributes.forget_module(key)
        self._note_modules()

    def _check_shapes(self, key: str, weights: Mapping[str, Tensor]) -> None:
        """torch would load the weights that fit before it refused the rest."""
        pair = weights, self.modules[key].state_dict()
        given, own = ({name: list(np.shape(x)) for name, x in each.items()} for each in pair)
        for name in (name for name in own | given if given.get(name) != own.get(name)):
            found, wanted = given.get(name, "missing"), own.get(name, "missing")
            raise ValueError(f"{name} is {found} in these weights, but {wanted} in module {key!r}.")

    def _in_precision(self) -> contextlib.AbstractContextManager[Any]:
        return computing_in(self._precision)

    def _known(self, key: str) -> str:
        if key not in self.modules:
            raise ValueError(f"There is no module {key!r}. {suggest(key, self.modules)}")
        return key

    def _with_bonus(self, model: M, batch: Batch) -> Batch:
        if not has_bonus(type(self)):
            return batch
        with in_mode(False, model, self.auxiliaries):
            bonus = self.reward_bonus(model, rows := batch.rows())
        if bonus is None:
            return batch
        if bonus.shape != rows.reward.shape:
            raise ValueError(
                f"reward_bonus must give a number for each of {len(rows.reward)} rows, but its "
                f"shape is {list(bonus.shape)}."
            )
        bonus = bonus.float().view_as(batch.reward)
        bonus = bonus.where(batch.valid, 0) if "valid" in batch else bonus
        self.log("bonus", batch.mean(bonus))
        return Batch(batch, reward=batch.reward + bonus)

    def _scale_rewards(self, model: Any, batch: Batch) -> Batch:
        scaled = {"reward": batch.reward * model.reward_scale} if self._scales_rewards else {}
        return Batch(batch, **scaled)

    def _measure_observations(self, model: Any, batch: Batch) -> None:
        if isinstance(model, Model) and model.holds_normalizer():
            return
        if hasattr(model, "preprocess") and "obs" in batch and size_of(batch):
            model.preprocess.update(batch.obs, true_rows(batch.valid) if "valid" in batch else None)

    def _each(self, by_id: dict[str, Any]) -> Iterator[tuple[str, M, Any]]:
        for self.module_id, value in by_id.items():
            yield self.module_id, self.modules[self.module_id], value
        self.module_id = None

    def _by_id(self, batches: Batch | Mapping[str, Batch]) -> dict[str, Batch]:
        """The batches that are not empty, in the modules' order, which every rank shares."""
        by_id = {DEFAULT_MODULE: batches} if isinstance(batches, Batch) else batches
        for key in by_id:
            if key not in self.modules:
                raise ValueError(
                    f"There is no module {key!r} to train. Pass a dict of Batches by module id. "
                    f"{suggest(key, self.modules)}"
                )
        return {key: by_id[key] for key in self.modules if _has_rows(by_id.get(key))}

    def _tensors(self, batches: Batch | Mapping[str, Batch]) -> dict[str, Batch]:
        by_id = self._by_id(batches)
        return {key: upload_batch(batch, self.device) for key, batch in by_id.items()}

    def _update(self, given: dict[str, Batch], abort: Callable[[], bool]) -> None:
        ranks = self._ranks
        with torch.no_grad(), self._in_precision():
            given = {key: self._with_bonus(model, x) for key, model, x in self._each(given)}
        unseen = {key: batch for key, batch in given.items() if key not in self.frozen}
        with ranks.pooling(self):
            with torch.no_grad(), self._in_precision():
                measures = self._measures_updates and self._scales_rewards
                for shard in ranks.gather(unseen, REWARD_FIELDS) if measures else ():
                    for _, model, batch in self._each(shard):
                        self.measure_rewards(model, batch)
                ranks.copy_buffers(self.modules)
                ranks.agree(given, self.modules, abort=False)
                prepared = {
                    key: self.prepare(model, self._scale_rewards(model, batch))
                    for key, model, batch in self._each(given)
                }
            self._own_attributes().load_pending()
            self._optimise(prepared, abort)
        with torch.no_grad():
            for _, model, batch in self._each(prepared):
                self.finish(model, batch)
            # Only now, so that a batch is read with the same statistics in all of its epochs.
            for _ in ranks.in_turn(self.modules) if self._measures_updates else ():
                for _, model, batch in self._each(unseen):
                    self._measure_observations(model, batch)
            if not self._measures_updates:
                ranks.copy_buffers(self.modules)
            ranks.copy_buffers({key: x.networks for key, x in self._auxiliaries.items()})
        self._own_attributes().load_pending()
        ranks.equalize(self)

    def _optimise(self, prepared: dict[str, Batch], abort: Callable[[], bool]) -> None:
        self._schedule_rates()
        self._shares = {key: self._ranks.share(key) for key in prepared}
        sources = {key: iter(self.minibatches(x, batch)) for key, x, batch in self._each(prepared)}
        while True:
            minibatches = {
                key: minibatch
                for key, _, source in self._each(sources)
                if (minibatch := next(source, None)) is not None
            }
            aborted = not sources and bool(prepared)
            if not (fed := self._ranks.agree(minibatches, self.modules, aborted)):
                return
            self._step(minibatches, fed)
            if abort():
                sources = {}

    def _schedule_rates(self) -> None:
        scheduled = self.schedule(self.config.lr_schedule)
        changed = "lr" in self._changed_settings.of(self.config)
        for key in self.modules:
            optimizers, factor = self._optimizers_of(key), scheduled
            if changed:
                factor = factor * follow_rate(optimizers, self._first_rates[key], self.config.lr)
            self._rate_factors[key] = factor
            for optimizer in optimizers:
                schedule_adams(optimizer, factor)
        for key in self._trained[:1]:
            self.log("lr", self.optimizers[key].param_groups[0]["lr"] * self._rate_factors[key])

    def _step(self, minibatches: dict[str, Batch], fed: list[str]) -> None:
        """`fed` are the modules that any rank has a minibatch for. This one may have none."""
        self._metrics.flush()
        self._note_modules()
        optimizers = [x for key in self.modules for x in self._optimizers_of(key)]
        for optimizer in optimizers:
            optimizer.zero_grad()
        # A graph can hold neither a group's messages nor the step of a `torch.optim` optimiser.
        applies = type(self._ranks) is Solo and all(type(x) is Adam for x in optimizers)
        with self._gathered(minibatches):
            self._metrics.add((self._compiled or self._train_step)(minibatches, fed, applies))
        if not applies:
            self._apply_gradients(fed)
        self.updates += 1
        self._own_attributes().load_pending()

    @contextlib.contextmanager
    def _gathered(self, minibatches: dict[str, Batch]) -> Iterator[None]:
        """Make what earlier steps have read. A CUDA graph would copy in the whole of its source."""
        lazy = [x for x in minibatches.values() if self._compiled and isinstance(x, LazyBatch)]
        for batch, key in itertools.product(lazy, self._read):
            batch.get(key)
        yield
        for batch in lazy:
            self._read.update(k for k, x in as_stored(batch).items() if type(x) is not Deferred)

    def _train_step(self, minibatches: dict[str, Batch], fed: list[str], applies: bool) -> Row:
        """This is compiled, with all that it calls. If it `applies`, it steps the optimisers."""
        if minibatches:
            with self._in_precision():
                loss = self.joint_loss(minibatches)
                self.log("loss", loss)
                own_losses = []
                for key, model, batch in self._each(minibatches):
                    for name, network in self.auxiliaries.items():
                        own = network.loss(model, batch.one_step().rows())
                        self.log(f"{name}_loss", own)
                        own_losses.append((own, self._auxiliaries[key].optimizers[name]))
            backward_apart(loss, own_losses, list(self._auxiliaries.values()))
        if applies:
            self._apply_gradients(fed)
        return self._metrics.take_row()

    def _apply_gradients(self, fed: list[str]) -> None:
        self._ranks.average_gradients(
            {key: parameters_of(*self._optimizers_of(key)) for key in self._trained}
        )
        for key, model, _ in self._each(dict.fromkeys(self._trained)):
            for number, optimizer in enumerate(self._optimizers_of(key)):
                if gradients := [p.grad for p in parameters_of(optimizer) if p.grad is not None]:
                    if not number:
                        self.process_gradients(model, gradients)
                    step_scheduled(optimizer, self._rate_factors[key])
            if key in fed:
                with torch.no_grad():
                    self.after_step(model)

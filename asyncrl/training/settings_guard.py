"""Refuses a change to the Learner's settings during a run, unless it takes effect."""

import dataclasses
import dis
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from asyncrl.attributes.kinds import home_of
from asyncrl.config.plan import Plan
from asyncrl.errors import ConfigError, suggest
from asyncrl.learners.changed_settings import copy_of, differs
from asyncrl.runs.checkpoints import snapshot
from asyncrl.settings import build

_READ_AT_EACH_UPDATE = {
    *("lr", "lr_schedule", "max_grad_norm", "epochs", "minibatch_size", "micro_batch_tokens"),
    *("gae_lambda", "trace_lambda", "max_rho", "max_c", "normalize_advantage"),
    *("clip", "clip_schedule", "clip_high", "max_ratio", "value_coef", "entropy_coef", "kl_coef"),
    *("tau", "target_every", "loss", "double", "policy_delay", "subset", "dropped"),
    *("target_noise", "target_noise_clip", "learn_temperature", "target_entropy"),
    *("expectile", "beta", "max_weight", "alpha"),
}
"""The shipped settings that only the Learner reads, and that can therefore change in a run."""
_CONSTRUCTORS = "__init__", "make_optimizer", "make_auxiliaries"


class SettingsGuard:
    def __init__(self, plan: Plan, learner: Any) -> None:
        self._plan, self._learner = plan, learner
        self._seen = self._in_range = copy_of(vars(learner.config))
        self._allowed: set[str] = set()

    def check_changes(self) -> None:
        """Call it after any code of the user's, so that a refused value is never saved."""
        now = vars(self._learner.config)
        if now == self._seen:
            return
        for name, value in now.items():
            if name not in self._seen:
                raise ConfigError(
                    f"config.{name} was set during the run, but algo has no such setting. "
                    f"{suggest(name, self._seen)}"
                )
            if differs(self._seen[name], value):
                self._check_change(name, value)
        self._seen = copy_of(now)

    def check_ranges(self) -> None:
        """Call it before a batch, since a schedule may leave its range after the last one."""
        if self._in_range is self._seen:
            return
        config, self._in_range = self._learner.config, self._seen
        values = {x.name: getattr(config, x.name) for x in dataclasses.fields(config) if x.init}
        plain = {k: _number(x) for k, x in values.items() if _is_storable(x)}
        try:
            build(type(config), plain, "algo")
        except ConfigError as error:
            raise ConfigError(f"A setting was changed during the run, and now {error}") from None

    def _check_change(self, name: str, value: Any) -> None:
        if name not in self._allowed and (reader := self._other_reader(name)):
            raise ConfigError(
                f"algo.{name} was changed from {self._seen[name]!r} to {value!r} during the run, "
                f"but {reader}, so the change would not take effect. Stop the run, and resume it "
                f"with another algo.{name}."
            )
        if not _is_storable(value):
            raise ConfigError(
                f"algo.{name} was changed to a {type(value).__name__} during the run, which a "
                "checkpoint cannot hold. Use numbers, text, lists and dicts."
            )
        self._allowed.add(name)

    def _other_reader(self, name: str) -> str | None:
        """Words for what has read that setting and will not read it again."""
        plan, config = self._plan, self._learner.config
        shipped = (x for x in type(config).__mro__ if home_of(x) == "asyncrl")
        is_shipped = any(name in getattr(x, "__dataclass_fields__", ()) for x in shipped)
        if is_shipped and name not in self._changeable():
            return "the run reads it only as it starts"
        for spec in plan.spec.models.values():
            if any(name in _settings_read(x, "algo") for x in _own_methods(spec.cls)):
                return f"{spec.cls.__name__} reads it, and each actor has a copy of its own"
        readers = [x for x in _own_methods(plan.algorithm) if name in _settings_read(x, "config")]
        # The rates of all optimisers follow `lr`, however they were made.
        if name != "lr" and readers and all(x.__name__ in _CONSTRUCTORS for x in readers):
            return f"{readers[0].__qualname__} reads it only once"
        return None

    def _changeable(self) -> set[str]:
        names = set(_READ_AT_EACH_UPDATE)
        if not (self._plan.off_policy or self._plan.offline):  # Replay works out discounts itself.
            names |= {"gamma", "normalize_reward"}
        if not getattr(self._learner.config, "learn_temperature", True):
            names.add("temperature")
        return names


def _own_methods(cls: type) -> Iterator[FunctionType]:
    for base in (base for base in cls.__mro__ if home_of(base) not in ("asyncrl", "torch")):
        for member in vars(base).values():
            member = member.fget if isinstance(member, property) else member
            if isinstance(method := getattr(member, "__wrapped__", member), FunctionType):
                yield method


def _settings_read(code: FunctionType | CodeType, holder: str) -> set[str]:
    """Each NAME where the code has `holder.NAME`, as in `self.config.NAME`."""
    code = code.__code__ if isinstance(code, FunctionType) else code
    pairs = itertools.pairwise(dis.get_instructions(code))
    names = {x.argval for before, x in pairs if before.argval == holder and x.opname == "LOAD_ATTR"}
    inner = (_settings_read(x, holder) for x in code.co_consts if isinstance(x, CodeType))
    return names.union(*inner)


def _is_storable(value: Any) -> bool:
    try:
        snapshot(value)
    except TypeError:
        return False
    return True


def _number(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray | Tensor) else value

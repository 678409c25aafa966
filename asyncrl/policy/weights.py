"""Saved weights: whose they are, and whether they fit a plan's models."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from asyncrl.config.plan import Plan
from asyncrl.data import DEFAULT_MODULE
from asyncrl.errors import ConfigError, suggest
from asyncrl.models.config import ModelConfig
from asyncrl.models.model import Model
from asyncrl.planning.planner import build_quietly
from asyncrl.runs import Run, checkpoints
from asyncrl.runs.checkpoints import Checkpoint, Checkpoints
from asyncrl.runs.files import absolute
from asyncrl.spaces import Spaces

_STARTING_VALUES = {"model.log_std": "log_std", "algo.temperature": "log_temperature"}
"""The settings that only give a weight its first value, with the end of that weight's name."""


class Origin(NamedTuple):
    """Where a new run's policy gets its first weights."""

    path: Path
    policy: str


def weights_of(checkpoint: Checkpoint) -> dict[str, dict[str, torch.Tensor]]:
    """By policy."""
    return checkpoint["learner"]["modules"]


def spaces_of(checkpoint: Checkpoint, policy: str) -> Spaces:
    return Spaces.from_plain(checkpoint.get("policies", {}).get(policy, checkpoint["spaces"]))


def choose_policy(checkpoint: Checkpoint, path: Path, name: str | None, key: str) -> str:
    """`name`, or the only one. `key` is how the user names it."""
    names = list(weights_of(checkpoint))
    if name is None and len(names) > 1:
        raise ConfigError(f"{path} has the policies {', '.join(names)}. Choose one with {key}.")
    if name is not None and name not in names:
        raise ConfigError(f"{path} has no policy {name}. {suggest(name, names)}")
    return name or names[0]


def find_origins(plan: Plan, policies: list[str] | None = None) -> dict[str, Origin]:
    """From `init_from`, and from each policy's own. Their paths are made absolute."""
    origins, named = {}, plan.config.policies if isinstance(plan.config.policies, dict) else {}
    for values in [plan.values, *(plan.values["policies"][name] for name in named)]:
        values["init_from"] = values["init_from"] and str(absolute(values["init_from"]))
    for name in plan.spec.models if policies is None else policies:
        own = named.get(name)
        if source := (own and own.init_from) or plan.config.init_from:
            path = absolute(source)
            path = path if path.is_file() else Checkpoints(Run(source).dir).find()
            saved = checkpoints.read(path)
            wanted = (own and own.init_policy) or (name if name in weights_of(saved) else None)
            key = f"policies.{name}.init_policy" if plan.spec.source.agents else "a multi-agent env"
            origins[name] = Origin(path, choose_policy(saved, path, wanted, key))
            _check_policy(plan, name, saved, origins[name], whole=False)
    return origins


def swapped_policies(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """Those that overrides give the weights of another run."""

    def origins(values: dict[str, Any]) -> dict[str, Any]:
        named = values["policies"] if isinstance(values.get("policies"), dict) else {}
        given = {name: x for name, x in named.items() if isinstance(x, dict) and x.get("init_from")}
        return {name: (x["init_from"], x.get("init_policy")) for name, x in given.items()}

    return [name for name, x in origins(after).items() if x != origins(before).get(name)]


def check_fits(plan: Plan, checkpoint: Checkpoint, path: Path) -> None:
    """Refuse a checkpoint of another env, model or set of policies."""
    for name in plan.spec.models:
        policy = choose_policy(checkpoint, path, name, "")
        _check_policy(plan, name, checkpoint, Origin(path, policy), whole=True)


def load_weights(model: Model, checkpoint: Checkpoint, origin: Origin, whole: bool = True) -> Any:
    """Gives the keys that only the model has, and those that only the checkpoint has."""
    try:
        return model.load_state_dict(weights_of(checkpoint)[origin.policy], strict=whole)
    except RuntimeError as error:
        raise ConfigError(
            f"{origin.path} does not fit the model: {' '.join(str(error).split())[:400]}"
        ) from None


def _check_policy(plan: Plan, name: str, saved: Checkpoint, origin: Origin, whole: bool) -> None:
    """Unless `whole`, heads may come and go."""
    model_spec, whose = plan.spec.models[name], "" if name == DEFAULT_MODULE else f" for {name}"
    pairs = zip(Spaces._fields, spaces_of(saved, origin.policy), model_spec.spaces, strict=True)
    for field, found, wanted in pairs:
        if found != wanted:
            raise ConfigError(
                f"{origin.path} was trained with the {field} space {found}, but "
                f"{plan.spec.source.name} has {wanted}{whose}."
            )
    changed = [
        f"model.{key}={_as_typed(x)}"
        for key, x in (vars(ModelConfig()) | saved["config"]["model"]).items()
        if plan.values["model"][key] != x
        and key not in ("log_std", "encoder", "freeze", "pretrained")
    ]
    if changed:
        raise ConfigError(f"{origin.path} has another model. To use it, set {' '.join(changed)}.")
    try:
        fresh, unused = load_weights(build_quietly(model_spec), saved, origin, whole)
    except ConfigError as error:
        theirs, ours = saved["config"]["algo"], plan.values["algo"]
        changed = [f"algo.{k}={_as_typed(x)}" for k, x in theirs.items() if ours.get(k, x) != x]
        hint = f" It was trained with {' '.join(changed)}." * bool(changed)
        raise ConfigError(f"{error}{hint}") from None
    loaded = weights_of(saved)[origin.policy].keys() - set(unused)
    for key, weight in _STARTING_VALUES.items():
        group, _, setting = key.partition(".")
        now = plan.values[group].get(setting)
        is_saved = any(x.endswith(weight) for x in loaded)
        is_read = key != "algo.temperature" or plan.values["algo"].get("learn_temperature")
        default = getattr(type(getattr(plan.config, group)), setting, None)
        if is_saved and is_read and now not in (default, saved["config"][group].get(setting)):
            plan.notes.append(f"{key} has no effect{whose}: the saved weights have their own.")
    for keys, verb in [(fresh, "start afresh"), (unused, "are left out")]:
        if keys:
            plan.notes.append(f"The weights {', '.join(keys)}{whose} {verb}.")


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

"""The env of evaluation: that of training, with `eval.env` on top."""

from collections.abc import Mapping
from typing import Any

from asyncrl.envs.source import EnvSource
from asyncrl.errors import ConfigError


def overlay(env: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Another id or factory is another env, to which the first one's arguments do not apply."""
    makers = {key: own.get(key) for key in ("id", "factory")}
    if any(x and x != env.get(key) for key, x in makers.items()):
        env = {**env, **makers, "kwargs": {}}
    if isinstance(own.get("kwargs"), Mapping):
        own = {**own, "kwargs": {**(env.get("kwargs") or {}), **own["kwargs"]}}
    return {**env, **own}


def check_alike(source: EnvSource, spaces: Any, other: EnvSource, its_spaces: Any) -> None:
    if its_spaces != spaces:
        raise ConfigError(
            f"With eval.env, {other.name} has {its_spaces}, but training has {spaces}. "
            "One policy plays both, so they must be the same."
        )
    if source.stateful and source.vector != other.vector:
        raise ConfigError(
            "What the wrappers of training learn cannot pass between a vector env and a single "
            "one. Give eval.env the same kind of env."
        )

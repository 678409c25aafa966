"""Turns the `callbacks` that a user gave as a class, instance, list or dict into a dict by name."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.loops.callback import Callback


def by_name(given: Any) -> dict[str, object]:
    """A callback that has no name is named after its class. An instance becomes its settings."""
    if not isinstance(given, Mapping):
        listed, given = given if isinstance(given, list | tuple) else filter(None, [given]), {}
        for each in map(_as_settings, listed):
            target = each.get("_target_") if isinstance(each, Mapping) else each
            name = re.split("[.:]", getattr(target, "__name__", str(target)))[-1].lower()
            name = re.sub(r"\W", "", name).strip("_") or "callback"
            given[f"{name}_{len(given)}" if name in given else name] = each
    for name in given:
        if not re.fullmatch(r"[^\W_][\w-]*", str(name)):
            raise ConfigError(
                f"callbacks go by name, and {name!r} cannot be one. Write "
                "+callbacks.NAME._target_=my_module.MyCallback."
            )
    return {str(name): _as_settings(each) for name, each in given.items()}


def _as_settings(given: object) -> object:
    """Replace an instance by its class and its arguments, from which a run makes its own."""
    if not isinstance(given, Callback):
        return given
    cls, (args, kwargs, attributes) = type(given), given._built
    names = vars(given).keys() - {"_built"}
    if changed := [x for x in names if attributes.get(x, given) is not vars(given)[x]]:
        raise ConfigError(
            f"{cls.__name__}.{min(changed)} was set after the callback was made, but a run makes "
            "its own from the same arguments. Pass it to the constructor."
        )
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    named = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    if len(args) > len(named):
        raise ConfigError(f"config.yaml holds the arguments of {cls.__name__} by name. Name each.")
    return {"_target_": cls, **dict(zip(named, args, strict=False)), **kwargs}

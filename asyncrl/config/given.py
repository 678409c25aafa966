"""A whole config that the user has composed, as in their own `@hydra.main`."""

from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asyncrl import settings
from asyncrl.config.overrides import Override, changes_of
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError


def changes_in(config: Mapping[str, Any], without: Sequence[str]) -> list[Override]:
    """An override for each of its settings. Its `hydra` node is for the Hydra that made it."""
    try:
        values = {key: _plain(config[key]) for key in config if key not in ("hydra", *without)}
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    values = settings.without_empty_groups(Config, values)
    return changes_of({key: x for key, x in values.items() if key != "algo" or x is not None})


def preset_of(config: Mapping[str, Any]) -> str | None:
    """The file that the user's Hydra chose for `env`, whose tuned settings then apply."""
    chosen = isinstance(config.get("env"), Mapping) and OmegaConf.is_config(config)
    if not (chosen and HydraConfig.initialized()):
        return None
    return HydraConfig.get().runtime.choices.get("env")


def _plain(value: Any) -> Any:
    if not OmegaConf.is_config(value):
        return value
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True, enum_to_str=True)

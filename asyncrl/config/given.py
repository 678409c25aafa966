"""Reads a whole config that users compose in their own `@hydra.main` and pass to `train`."""

from collections.abc import Mapping, Sequence

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from asyncrl.config.compose import drop_empty
from asyncrl.config.overrides import Override, changes_of
from asyncrl.errors import ConfigError


def changes_in(config: Mapping[str, object], without: Sequence[str]) -> list[Override]:
    """An override for each setting, apart from the groups `without` and Hydra's own settings."""
    try:
        values = {key: _plain(config[key]) for key in config if key not in ("hydra", *without)}
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    return changes_of(drop_empty(values))


def preset_of(config: Mapping[str, object]) -> str | None:
    """The file that the user's Hydra chose for `env`, whose tuned settings then apply."""
    chosen = isinstance(config.get("env"), Mapping) and OmegaConf.is_config(config)
    if not (chosen and HydraConfig.initialized()):
        return None
    return HydraConfig.get().runtime.choices.get("env")


def _plain(value: object) -> object:
    if not OmegaConf.is_config(value):
        return value
    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True, enum_to_str=True)

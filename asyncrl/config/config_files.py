"""The errors that the `Composer` raises for a config file that is missing or not named `.yaml`."""

import re
from collections.abc import Sequence
from pathlib import Path

from asyncrl.errors import ConfigError, suggest
from asyncrl.runs.files import absolute

_SUFFIX = re.compile(r"\.(ya?ml)?$", re.IGNORECASE)
_IGNORED = ".yml", ".YAML", ".YML", ".Yaml"


def stem_of(name: str) -> str:
    """The name without a final dot, and without a YAML suffix in any spelling."""
    return _SUFFIX.sub("", name)


def misnamed(path: Path) -> ConfigError:
    return ConfigError(f"Hydra reads only .yaml files. Rename {path} to {path.stem}.yaml.")


def check_suffix(folders: Sequence[Path], stem: str) -> None:
    """Refuse a file that would be chosen if it ended in `.yaml`. Earlier folders win."""
    for folder in folders:
        if (folder / f"{stem}.yaml").is_file():
            return
        for suffix in _IGNORED:
            if (path := folder / f"{stem}{suffix}").is_file():
                raise misnamed(path)


def not_found(name: str) -> ConfigError:
    """The error for a `--config-name` that is not a file and comes with no `--config-dir`."""
    folder = absolute(name).parent
    files = (x for x in folder.glob("*") if stem_of(x.name) != x.name)
    near = [str(Path(name).parent / x.name) for x in files]
    return ConfigError(
        f"There is no file {name}. Give the path of a .yaml file, or its folder as --config-dir. "
        f"{suggest(stem_of(name) + '.yaml', near) if near else ''}".strip()
    )

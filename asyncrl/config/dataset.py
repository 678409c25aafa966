"""Finds and checks the Minari dataset that a run trains on."""

from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError, suggest
from asyncrl.extras import require
from asyncrl.runs.files import absolute
from asyncrl.spaces import Spaces


def find_dataset(name: str | None) -> Path:
    """The folder that Minari reads."""
    minari = require("minari", "algo.dataset")
    if name is None:
        raise ConfigError("Set algo.dataset to a Minari dataset. `asyncrl record` makes one.")
    home = minari.storage.get_dataset_path("")
    for folder in (absolute(name) / "data", absolute(name), Path(home, name, "data")):
        if (folder / "metadata.json").is_file():
            return folder
    known = [str(x.parents[1].relative_to(home)) for x in Path(home).rglob("data/metadata.json")]
    raise ConfigError(
        f"There is no Minari dataset {name} in {home}, and no such folder. "
        f"{suggest(name, known) if known else ''} To fetch a public one: minari download ID"
    )


def open_dataset(name: str | None, spaces: Spaces, env: str) -> Any:
    folder = find_dataset(name)
    try:
        dataset = require("minari", "algo.dataset").MinariDataset(folder)
    except (ValueError, KeyError, OSError, AssertionError) as error:
        raise ConfigError(f"Minari cannot read the dataset {name}: {error!r}") from None
    theirs = dataset.observation_space, dataset.action_space
    for field, found, wanted in zip(Spaces._fields, theirs, spaces, strict=True):
        if found != wanted:
            raise ConfigError(
                f"The dataset {name} has the {field} space {found}, but {env} has {wanted}. "
                "Choose the env, and the preprocessing, that it was recorded with."
            )
    if not dataset.total_steps:
        raise ConfigError(f"The dataset {name} has no steps.")
    return dataset

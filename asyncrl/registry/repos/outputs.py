"""Checks that a run of a repository's code left an agent, when it ends and when it is published."""

import glob
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.runs import Run

FILES = "files"


def has_agent(files: Path, component: dict[str, Any]) -> bool:
    """Whether the component's `file` exists, perhaps with an ending such as .zip added."""
    return "file" not in component or any(files.glob(f"{glob.escape(component['file'])}*"))


def check_version(run: Run, version: str) -> None:
    """A published version never changes, so refuse one that could not be enabled."""
    component = run.config["component"]
    if version in [f"{run.config['name']}:{x}" for x in component.get("versions", ())]:
        raise ConfigError(f"{version} is already a version in its repository. Choose another.")
    if not has_agent(run.dir / FILES, component):
        raise ConfigError(f"{run.dir} left no {component['file']}, so it holds no agent.")

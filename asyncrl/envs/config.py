"""The `env` settings."""

from dataclasses import dataclass
from typing import Any, Literal

from asyncrl.settings import Importable, setting


@dataclass
class EnvConfig:
    id: str | None = setting(None, "A registered Gymnasium id, or `module:id` to import it first.")
    factory: Importable | None = setting(
        None, "A class or function that returns an env. If it takes `index`, it gets its number."
    )
    backend: Literal["gymnasium"] = setting("gymnasium", "The library that makes `env.id`.")
    kwargs: dict[str, Any] = setting({}, "Arguments for the env.")
    threads: bool = setting(False, "Give each env a thread, for envs that block on I/O.")
    max_steps: int | None = setting(None, "Truncate episodes at this length.", ge=1)

"""Rewrites docs/settings.md from the dataclasses that define the settings."""

import dataclasses
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.config.schema import Config, parse

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "settings.md"
INTRODUCTION = """# Settings

These are the defaults. A preset changes some, and `asyncrl train env=cartpole --cfg` prints the
result. The keys of `loop` and `services.NAME` are `_target_` and the arguments of
[your classes](loops.md). `policies` is under [Several agents](multi-agent.md#policies).
"""


def rows(cls: Any, prefix: str) -> Iterator[str]:
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        if dataclasses.is_dataclass(hint):
            yield from rows(hint, f"{prefix}{field.name}.")
        elif "help" in field.metadata:
            default = field.default_factory() if callable(field.default_factory) else field.default
            shown = json.dumps(default, separators=(",", ":")).replace('"', "")
            options = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
            choice = f" One of: {', '.join(f'`{x}`' for x in options)}." if options else ""
            yield f"| `{prefix}{field.name}` | `{shown}` | {field.metadata['help']}{choice} |\n"


def section(title: str, cls: Any, prefix: str = "") -> str:
    return f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|\n" + "".join(
        rows(cls, prefix)
    )


def page() -> str:
    text = INTRODUCTION + section("Every run", Config)
    for path in sorted((ROOT / "configs" / "algo").glob("*.yaml")):
        algorithm, _ = parse(Composer().compose([overrides.Override("algo", path.stem)]))
        text += section(f"algo={path.stem}", algorithm.Config, "algo.")
    return text


if __name__ == "__main__":
    PAGE.write_text(page())

"""Rewrites docs/settings.md from the dataclasses that define the settings."""

import dataclasses
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncrl import LanguageLearner, OfflineLearner, OffPolicyLearner, OnPolicyLearner
from asyncrl.config import overrides
from asyncrl.config.compose import Composer
from asyncrl.config.schema import Config, parse

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "settings.md"
INTRODUCTION = """# Settings

These are the defaults. `asyncrl train env=cartpole --cfg` prints them as an algorithm and a preset
change them. A few more [go by the env's spaces](algorithms.md#models). The keys of `loop`,
`services.NAME` and `callbacks.NAME` are `_target_` and the arguments of [your classes](loops.md).
`policies` is under [Several agents](multi-agent.md#policies).
"""
KINDS = {
    "On-policy": OnPolicyLearner,
    "Off-policy": OffPolicyLearner,
    "Offline": OfflineLearner,
    "Language models": LanguageLearner,
}


def fields(cls: Any, prefix: str) -> Iterator[tuple[str, str, str]]:
    """Each key, with its default and its meaning."""
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        hint = hints[field.name]
        if dataclasses.is_dataclass(hint):
            yield from fields(hint, f"{prefix}{field.name}.")
        elif "help" in field.metadata:
            default = field.default_factory() if callable(field.default_factory) else field.default
            shown = json.dumps(default, separators=(",", ":")).replace('"', "")
            options = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
            choices = ", ".join(f"`{x}`" for x in options)
            meaning = field.metadata["help"] + f" One of {choices}." * bool(choices)
            yield prefix + field.name, shown, meaning


def section(title: str, configs: dict[str, Any], prefix: str) -> str:
    """A default names the algorithms that have it, unless all do."""
    users: dict[tuple[str, str], dict[str, list[str]]] = {}
    for name, config in configs.items():
        for key, default, meaning in fields(config, prefix):
            users.setdefault((key, meaning), {}).setdefault(default, []).append(name)
    text = f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|\n"
    for (key, meaning), defaults in users.items():
        named = {
            x: "" if len(y) == len(configs) else f" ({', '.join(y)})" for x, y in defaults.items()
        }
        text += (
            f"| `{key}` | {'; '.join(f'`{x}`{who}' for x, who in named.items())} | {meaning} |\n"
        )
    return text


def page() -> str:
    names = sorted(path.stem for path in (ROOT / "asyncrl" / "algorithms").glob("[!_]*.py"))
    algorithms = {x: parse(Composer().compose([overrides.Override("algo", x)]))[0] for x in names}
    text = INTRODUCTION + section("Every run", {"": Config}, "")
    for title, base in KINDS.items():
        configs = {name: x.Config for name, x in algorithms.items() if issubclass(x, base)}
        text += section(title, configs, "algo.")
    return text


if __name__ == "__main__":
    PAGE.write_text(page())

"""Brings checkpoints and configs of earlier formats up to date as they are read."""

import re
from typing import Any

import asyncrl

_SECOND_NAMES = {"._readers.": ".cnns.0.", "._parts.": ".parts.0.", "._heads.": ".heads.0."}


def migrate(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if checkpoint["format"] == 1:
        for group in ("modules", "targets"):
            for weights in checkpoint.get("learner", {}).get(group, {}).values():
                _drop_second_names(weights)
        progress = checkpoint.get("progress", {})
        if isinstance(masked := progress.get("masked", False), bool):
            progress["masked"] = ["default"] * masked
    return checkpoint | {"config": migrate_config(checkpoint.get("config"))}


def migrate_config(values: Any) -> Any:
    """Format 1 has `env.in_a_row`, and names a shipped class by its file, not as `asyncrl.NAME`."""
    if not isinstance(values, dict):
        return values
    if "life_terminal" in values:
        values = {key: x for key, x in values.items() if key != "in_a_row"}
    old = re.fullmatch(r"asyncrl\.[\w.]+\.(\w+)", str(values.get("_target_")))
    renamed = {"_target_": f"asyncrl.{old[1]}"} if old and old[1] in dir(asyncrl) else {}
    return {key: migrate_config(x) for key, x in values.items()} | renamed


def _drop_second_names(weights: dict[str, Any]) -> None:
    """Format 1 has the CNN, the preprocessor and the policy head of a plain space twice."""
    for name in list(weights):
        for second, first in _SECOND_NAMES.items():
            if second in name and name.replace(second, first) in weights:
                del weights[name]

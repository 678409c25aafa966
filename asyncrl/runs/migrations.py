"""Brings checkpoints of earlier formats up to date as they are read."""

from typing import Any

_SECOND_NAMES = {"._readers.": ".cnns.0.", "._parts.": ".parts.0.", "._heads.": ".heads.0."}


def migrate(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if checkpoint["format"] == 1:
        for group in ("modules", "targets"):
            for weights in checkpoint.get("learner", {}).get(group, {}).values():
                _drop_second_names(weights)
    return checkpoint


def _drop_second_names(weights: dict[str, Any]) -> None:
    """Format 1 has the CNN, the preprocessor and the policy head of a plain space twice."""
    for name in list(weights):
        for second, first in _SECOND_NAMES.items():
            if second in name and name.replace(second, first) in weights:
                del weights[name]

"""Brings checkpoints, configs and replay files of earlier formats up to date as they are read."""

import re
from typing import Any

import asyncrl

_SECOND_NAMES = {"._readers.": ".cnns.0.", "._parts.": ".parts.0.", "._heads.": ".heads.0."}
_MUJOCO = {"Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedPendulum"}
_MUJOCO |= {"InvertedDoublePendulum", "Pusher", "Reacher", "Swimmer", "Walker2d"}
_ADDED: dict[str, dict[str, object]] = {
    "stop.window": {
        "compile": "auto",
        "precision": "auto",
        "repeatable": "auto",
        "model.freeze": [],
        "model.lora_alpha": 32.0,
        "model.lora_rank": 16,
        "replay.her": False,
        "replay.shards": 1,
        "stop.metric": "return_mean",
        "stop.mode": "max",
    },
    "algo.learning_starts": {"algo.momentum": 0.9},
    "algo.max_reply_tokens": {"algo.max_calls": 100},
    "algo.critics": {
        "algo.critic_dropout": 0.0,
        "algo.critic_layer_norm": False,
        "algo.memory_size": 64,
    },
}
"""The non-null defaults of settings that older runs lack. Each group of defaults applies to the
runs that have the setting which is its key."""


def migrate(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if checkpoint["format"] == 1:
        for group in ("modules", "targets"):
            for weights in checkpoint.get("learner", {}).get(group, {}).values():
                _drop_second_names(weights)
        progress = checkpoint.get("progress", {})
        if isinstance(masked := progress.get("masked", False), bool):
            progress["masked"] = ["default"] * masked
    return {"wrappers": {}} | checkpoint | {"config": migrate_config(checkpoint.get("config"))}


def migrate_config(values: Any) -> Any:
    """Update a config, or a part of one, at every depth.

    Format 1 has `env.in_a_row`, uses no sticky actions on envpool unless it asks for them, and
    names a shipped class by its file, not as `asyncrl.NAME`.
    """
    if not isinstance(values, dict):
        return values
    if "life_terminal" in values and "in_a_row" in values:
        values = {key: x for key, x in values.items() if key != "in_a_row"}
        if values.get("backend") == "envpool" and _is_atari(values.get("id")):
            values["kwargs"] = {"repeat_action_probability": 0.0} | values.get("kwargs", {})
    old = re.fullmatch(r"asyncrl\.[\w.]+\.(\w+)", str(values.get("_target_")))
    renamed = {"_target_": f"asyncrl.{old[1]}"} if old and old[1] in dir(asyncrl) else {}
    return {key: migrate_config(x) for key, x in values.items()} | renamed


def with_added_settings(settings: dict[str, object]) -> dict[str, object]:
    """Add the defaults that an older run's flat settings lack, so that it groups with newer
    runs."""
    added = (own for key, own in _ADDED.items() if key in settings)
    return settings | {key: x for own in added for key, x in own.items() if key not in settings}


def _is_atari(name: object) -> bool:
    """Among envpool's ids that end in -v5, all but MuJoCo's are Atari games."""
    found = re.fullmatch(r"(?:ALE/)?(\w+)-v5", str(name))
    return bool(found and found[1] not in _MUJOCO)


def migrate_replay(index: dict[str, Any], name: str) -> dict[str, Any]:
    """Format 1 keeps all steps in the index file itself, which is called `name`."""
    if index["format"] > 1:
        return index
    return index | {"parts": [{"file": name, "steps": {}, "env_steps": index["env_steps"]}]}


def _drop_second_names(weights: dict[str, object]) -> None:
    """Format 1 has the CNN, the preprocessor and the policy head of a plain space twice."""
    for name in list(weights):
        for second, first in _SECOND_NAMES.items():
            if second in name and name.replace(second, first) in weights:
                del weights[name]

"""An optimiser's saved state, loaded so that a changed setting still takes effect."""

from typing import Any

from asyncrl.attributes.kinds import PLAIN


def settings_of(optimizer: Any) -> list[dict[str, Any]]:
    """Those of each group of parameters, before any scheduler has changed the rate."""
    return [
        {key: x for key, x in group.items() if isinstance(x, (*PLAIN, tuple))}
        | {"lr": float(group.get("initial_lr", group["lr"]))}
        for group in optimizer.param_groups
    ]


def load_optimizer(optimizer: Any, state: Any, before: list[Any] | None, now: list[Any]) -> None:
    """A setting that was `before` and is `now` takes effect. A scheduled rate moves with it."""
    optimizer.load_state_dict(state)
    for group, old, new in zip(optimizer.param_groups, before or now, now, strict=True):
        share = group["lr"] / old["lr"] if before and old["lr"] else 1.0
        group.update({key: x for key, x in new.items() if old.get(key, x) != x})
        if not before or old["lr"] != new["lr"]:
            group["lr"] = new["lr"] * share

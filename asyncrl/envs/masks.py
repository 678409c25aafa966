"""Finds and checks the action mask in an env's observation or `info`, for actors and datasets. A
mask is true for each legal choice, with the elements of a MultiDiscrete laid end to end."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete

from asyncrl.data import Nest
from asyncrl.envs.contract import Breach
from asyncrl.spaces import Spaces, choices

KEY = "action_mask"


def in_observation(space: object) -> bool:
    return isinstance(space, Dict) and KEY in space.spaces


def find(obs: Nest, info: Mapping[str, object]) -> Nest:
    if isinstance(obs, dict) and KEY in obs:
        return obs[KEY]
    return info.get(KEY) if info else None


def with_own_mask(info: Nest) -> Nest:
    """An env may write each mask into the same array, and a Loop may store its step later."""
    has_mask = isinstance(info, Mapping) and KEY in info
    return {**info, KEY: copy.deepcopy(info[KEY])} if has_mask else info


def read(mask: Nest, spaces: Spaces, rows: np.ndarray | None = None) -> np.ndarray:
    """A checked mask for one step, or for a vector env's. Only its `rows` need a legal action."""
    legal = _parse(mask, spaces, getattr(rows, "shape", ()))
    if rows is not None:
        legal[~rows] = True
    if not _allows_some(legal, spaces).all():
        raise Breach(f"{KEY} allows no action, but the episode has not ended")
    return legal


def read_final(
    obs: Nest, info: Mapping[str, Any], spaces: Spaces, leading: tuple[int, ...] = ()
) -> np.ndarray:
    """The mask that a value is bootstrapped with. It is all true where the env gave no usable one.

    At the end of an episode many envs give zeros, or nothing, though a time limit is no ending.
    """
    if leading and info and isinstance(info.get("final_info"), dict):
        info = info["final_info"]  # A vector env has already reset.
    try:
        return read_logged(find(obs, info), spaces, leading)
    except Breach:  # `read` refuses such a mask at any step that is acted on.
        return np.ones((*leading, choices(spaces.action).sum()), bool)  # type: ignore[arg-type]


def read_logged(mask: Nest, spaces: Spaces, leading: tuple[int, ...]) -> np.ndarray:
    """Check the masks of steps that were already taken. A mask that allows nothing becomes true."""
    legal = _parse(mask, spaces, leading)
    return legal | ~_allows_some(legal, spaces)[..., None]


def allows(legal: np.ndarray, action: Nest, spaces: Any) -> bool:
    """Whether all the actions are legal. They count from 0, and have the masks' leading axes."""
    counts = choices(spaces.action)
    places = np.reshape(action, (*legal.shape[:-1], -1)) + counts.cumsum() - counts
    return bool(np.take_along_axis(legal, places, -1).all())


def _parse(mask: Nest, spaces: Spaces, leading: tuple[int, ...]) -> np.ndarray:
    if not isinstance(spaces.action, Discrete | MultiDiscrete):
        raise Breach(
            f"{KEY} needs a Discrete or MultiDiscrete action space, but the env has "
            f"{spaces.action}. To ignore it, set env.action_mask=false"
        )
    shape = (*leading, int(choices(spaces.action).sum()))
    if leading and getattr(mask, "dtype", None) == np.dtype(object):
        mask = [np.ones(shape[-1]) if row is None else _flat(row) for row in mask]
    elif leading and isinstance(mask, tuple):
        mask = np.concatenate(mask, axis=1)
    array = np.asarray(mask if leading else _flat(mask))
    if array.size != np.prod(shape) or ((array != 0) & (array != 1)).any():
        raise Breach(
            f"{KEY} must be {shape[-1]} values of 0 or 1, one for each choice of {spaces.action}, "
            f"but is {array}. To ignore it, set env.action_mask=false"
        )
    return array.reshape(shape).astype(bool)


def _allows_some(legal: np.ndarray, spaces: Any) -> Any:
    counts = choices(spaces.action)
    return np.logical_or.reduceat(legal, counts.cumsum() - counts, axis=-1).all(-1)


def _flat(mask: Nest) -> Nest:
    """Gymnasium's own form for a MultiDiscrete is a tuple with an array for each element."""
    return np.concatenate([np.ravel(x) for x in mask]) if isinstance(mask, tuple) else mask

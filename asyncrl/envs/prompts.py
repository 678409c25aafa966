"""`asyncrl.prompt_env`, which makes a language model's env from prompts and a reward function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Text

from asyncrl.data import Nest
from asyncrl.envs import contract
from asyncrl.envs.contract import Info, StepResult
from asyncrl.errors import ConfigError


class _Prompts(gymnasium.Env[Nest, str]):
    observation_space = action_space = Text(2**31, min_length=0)

    def __init__(self, prompts: Any, reward: Callable[[Any, str], Any]) -> None:
        self._prompts, self._reward = prompts, reward

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Nest, Info]:
        super().reset(seed=seed)
        number = int(self.np_random.integers(len(self._prompts)))
        self._item = _item_of(self._prompts, number)
        return _prompt_of(self._item, number), {"item": self._item}

    def step(self, reply: str) -> StepResult:
        return "", self._reward(self._item, reply), True, False, {"item": self._item}


class _AsyncPrompts(_Prompts):
    async def step(self, reply: str) -> StepResult:  # type: ignore[override]
        return "", await self._reward(self._item, reply), True, False, {"item": self._item}


def prompt_env(prompts: Any, reward: Callable[[Any, str], Any]) -> gymnasium.Env[Any, str]:
    """An env whose episode is one reply to one of `prompts`, which the seed draws.

    `prompts` is a list, an array, or a table or column of pandas, Arrow, Polars or `datasets`. Each
    item is text, chat messages, or a dict with either under `prompt`, and a table's row is such a
    dict. `reward(item, reply)` gets that same item and gives a number. It may be an `async def`.
    A Loop finds the item in `step.info["item"]`.
    """
    listed = hasattr(prompts, "__len__") and hasattr(prompts, "__getitem__")
    if isinstance(prompts, str | Mapping) or not (listed and len(prompts)):
        raise ConfigError(
            f"prompt_env needs a list or a table of prompts, but got {prompts!r:.80}."
        )
    try:
        _prompt_of(_item_of(prompts, 0), 0)
    except contract.Breach as breach:
        raise ConfigError(f"{breach}.") from None
    is_async = any(map(inspect.iscoroutinefunction, (reward, type(reward).__call__)))
    return (_AsyncPrompts if is_async else _Prompts)(prompts, reward)


def _item_of(prompts: Any, number: int) -> object:
    """Take an item by its position. The brackets of pandas and Polars take a label or a column."""
    if hasattr(prompts, "iloc") and prompts.ndim == 2:
        return prompts.iloc[[number]].to_dict("records")[0]
    if hasattr(prompts, "to_pylist"):
        return prompts.slice(number, 1).to_pylist()[0]
    if hasattr(prompts, "to_dicts"):
        return prompts.row(number, named=True)
    item = getattr(prompts, "iloc", prompts)[number]
    if isinstance(item, np.void):  # A row of an array with named fields.
        return dict(zip(item.dtype.names or (), item.tolist(), strict=True))
    return item


def _prompt_of(item: Any, number: int) -> object:
    if hasattr(item, "keys"):  # A dict, or a row of pandas.
        if "prompt" not in item:
            raise contract.Breach(
                f"Item {number} has the keys {list(item.keys())}. Put its text or its messages "
                "under 'prompt'"
            )
        item = item["prompt"]
    if hasattr(item, "to_list"):  # Polars gives a column's list as a Series.
        item = item.to_list()
    return contract.read_text(item, f"The prompt of item {number}")

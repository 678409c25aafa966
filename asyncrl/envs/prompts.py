"""A list of prompts and a reward function, as an env."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.spaces import Text

from asyncrl.envs import contract
from asyncrl.errors import ConfigError


class _Prompts(gymnasium.Env[Any, str]):
    observation_space = action_space = Text(2**31, min_length=0)

    def __init__(self, prompts: Sequence[Any], reward: Callable[[Any, str], Any]) -> None:
        self._prompts, self._reward = prompts, reward

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._item = self._prompts[int(self.np_random.integers(len(self._prompts)))]
        return _prompt_of(self._item), {}

    def step(self, reply: str) -> Any:
        return "", self._reward(self._item, reply), True, False, {}


class _AsyncPrompts(_Prompts):
    async def step(self, reply: str) -> Any:  # type: ignore[override]
        return "", await self._reward(self._item, reply), True, False, {}


def prompt_env(
    prompts: Sequence[Any], reward: Callable[[Any, str], Any]
) -> gymnasium.Env[Any, str]:
    """An env whose episode is one reply to one of `prompts`, which the seed draws.

    Each is text, chat messages, or a dict with either under `prompt`. `reward(item, reply)` gets
    that same item and gives a number. It may be an `async def`.
    """
    if isinstance(prompts, str | Mapping) or not (hasattr(prompts, "__len__") and len(prompts)):
        raise ConfigError(f"prompt_env needs a list of prompts, but got {prompts!r:.80}.")
    try:
        contract.read_text(_prompt_of(prompts[0]), "The first prompt")
    except contract.Breach as breach:
        raise ConfigError(f"{breach}. A dict needs one of those under 'prompt'.") from None
    calls = reward, type(reward).__call__
    return (_AsyncPrompts if any(map(inspect.iscoroutinefunction, calls)) else _Prompts)(
        prompts, reward
    )


def _prompt_of(item: Any) -> Any:
    return item.get("prompt", item) if isinstance(item, Mapping) else item

"""The `env` group of settings, which says which env a run uses and how it is preprocessed."""

from dataclasses import dataclass
from typing import Any, Literal

from asyncrl.errors import ConfigError
from asyncrl.settings import Importable, Target, setting


@dataclass
class EnvConfig:
    id: str | None = setting(None, "The env's id in its backend; `module:id` imports that first.")
    factory: Importable | None = setting(None, "A class or function that returns an env.")
    backend: Literal[
        "gymnasium", "vector", "envpool", "gym", "dm_control", "pettingzoo", "openspiel"
    ] = setting("gymnasium", "What makes `env.id`.")
    kwargs: dict[str, Any] = setting({}, "Arguments for the env.")
    threads: bool = setting(False, "Give each env a thread, for envs that block on I/O.")
    max_steps: int | None = setting(None, "Truncate at this length, not the id's own limit.", ge=1)
    wrappers: list[Any] = setting([], "Wrapper classes, each alone or as `_target_` and arguments.")
    frame_skip: int | None = setting(
        None, "Env steps for each action; null is 4 on Atari.", ge=1, le=10_000
    )
    pixels: bool = setting(False, "Observe rendered images in place of the state.")
    resize: list[int] | None = setting(None, "Height and width of images, as in [84,84].", ge=1)
    frame_stack: int | None = setting(
        None, "Observations to stack; null is 4 on Atari.", ge=1, le=1000
    )
    reward_scale: float = setting(1.0, "Multiplies the rewards that are trained on.", gt=0)
    clip_reward: bool | None = setting(None, "Train on rewards in [-1, 1]; null is on for Atari.")
    life_terminal: bool | None = setting(
        None, 'Train as if a fall in `info["lives"]` ended the episode; null is on for Atari.'
    )
    action_mask: bool = setting(True, "Obey an `action_mask` in the observation or in `info`.")

    def __post_init__(self) -> None:
        if self.resize and len(self.resize) != 2:
            raise ConfigError(f"env.resize={self.resize} must be [height,width], as in [84,84].")
        self.wrappers = [
            Target.parse(wrapper, f"env.wrappers.{i}", positional=1)
            for i, wrapper in enumerate(self.wrappers)
        ]

"""Other people's envs, which have no preset. Every side makes them here, and is scored by them."""

import os
import time
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator

LOG = "EPISODE_LOG"
"""The variable that names the file of a run's episodes."""


class Foreign(NamedTuple):
    id: str
    kind: str
    wrappers: tuple[str, ...] = ()


_FLAT = ("minigrid.wrappers:FlatObsWrapper",)
_PIXELS = "minigrid.wrappers:RGBImgPartialObsWrapper", "minigrid.wrappers:ImgObsWrapper"

COMPARED = {
    "LunarLander": Foreign("LunarLander-v3", "vector"),
    "BipedalWalker": Foreign("BipedalWalker-v3", "vector, continuous actions"),
    "FlappyBird": Foreign("flappy_bird_gymnasium:FlappyBird-v0", "180 lidar rays"),
    "Taxi": Foreign("Taxi-v4", "500 states, rare reward"),
    "MinAtar Breakout": Foreign("MinAtar/Breakout-v1", "10x10 pixels"),
    "MiniGrid LavaGap": Foreign("minigrid:MiniGrid-LavaGapS5-v0", "56x56 pixels", _PIXELS),
    "MiniGrid DoorKey": Foreign("minigrid:MiniGrid-DoorKey-5x5-v0", "sparse reward", _FLAT),
    "POPGym CartPole": Foreign("popgym:popgym-PositionOnlyCartPoleEasy-v0", "hidden speeds"),
}
HELD_OUT = {
    "MiniGrid Empty": Foreign("minigrid:MiniGrid-Empty-Random-6x6-v0", "56x56 pixels", _PIXELS),
    "Reacher": Foreign("Reacher-v5", "vector, continuous actions"),
    "Double pendulum": Foreign("InvertedDoublePendulum-v5", "vector, continuous actions"),
}
"""No default is chosen on these. They show whether a choice holds on other envs."""
ENVS = COMPARED | HELD_OUT


class Logged(gymnasium.Wrapper):
    """Writes a line as each episode ends: the time, the steps of this process, and the return."""

    _steps: ClassVar[int] = 0

    def reset(self, **options: Any) -> Any:
        self._return = 0.0
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = result = super().step(action)
        Logged._steps += 1
        self._return += float(reward)
        if terminated or truncated:
            with Path(os.environ[LOG]).open("a") as file:
                print(time.time(), Logged._steps, self._return, file=file)
        return result


def make(name: str) -> gymnasium.Env:
    foreign = ENVS[name]
    if foreign.id.startswith("MinAtar") and foreign.id not in gymnasium.registry:
        load_env_creator("minatar.gym:register_envs")()
    env = gymnasium.make(foreign.id)
    for wrapper in foreign.wrappers:
        env = load_env_creator(wrapper)(env)
    return Logged(env)

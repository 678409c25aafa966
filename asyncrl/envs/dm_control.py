"""Wraps a task of the DeepMind Control Suite as a Gymnasium env, for `env.backend=dm_control`."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from asyncrl.data import Nest
from asyncrl.envs.contract import Info, StepResult
from asyncrl.extras import require

_VIDEO_SIZE = 240, 320


class ControlEnv(gymnasium.Env[np.ndarray, np.ndarray]):
    """Observes the state as one vector, or else images of size `pixels`."""

    def __init__(
        self,
        domain: str,
        task: str,
        pixels: Sequence[int] | None,
        repeat: int,
        camera: int = 0,
        shadows: bool = True,
        **kwargs: object,
    ) -> None:
        self.env = require("dm_control.suite", domain).load(domain, task, task_kwargs=kwargs)
        self._pixels, self._repeat, self._camera = pixels, repeat, camera
        # Without a GPU, these are three quarters of the time that an image takes.
        self._flags = {} if shadows else {"shadow": False, "reflection": False}
        self.render_mode = "rgb_array"
        fps = round(1 / self.env.control_timestep())
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        action = self.env.action_spec()
        self.action_space = Box(action.minimum, action.maximum, action.shape, np.float64)
        if pixels:
            self.observation_space = Box(0, 255, (*pixels, 3), np.uint8)
        else:
            size = sum(int(np.prod(spec.shape)) for spec in self.env.observation_spec().values())
            self.observation_space = Box(-np.inf, np.inf, (size,), np.float32)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Nest, Info]:
        if seed is not None:
            self.env.task.random.seed(seed)
        return self._observe(self.env.reset()), {}

    def step(self, action: Nest) -> StepResult:
        reward = 0.0
        for _ in range(self._repeat):  # Here, so that the frames in between are not drawn.
            step = self.env.step(action)
            reward += step.reward
            if step.last():
                break
        # The suite's tasks end by a time limit, which leaves the discount at 1.
        terminated = step.last() and step.discount == 0
        return self._observe(step), reward, terminated, step.last() and not terminated, {}

    def render(self) -> Nest:
        return self.env.physics.render(*_VIDEO_SIZE, camera_id=self._camera)

    def close(self) -> None:
        self.env.physics.free()

    def _observe(self, step: Any) -> np.ndarray:
        if self._pixels:
            return self.env.physics.render(
                *self._pixels, camera_id=self._camera, render_flag_overrides=self._flags
            )
        return np.concatenate([np.ravel(x) for x in step.observation.values()], dtype=np.float32)

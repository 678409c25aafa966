"""An env that is written in torch and steps all its copies at once, on any device.

asyncrl train env=torch_env.Pucks actors.loops=256 algo.rollout=16 stop.steps=1e5
"""

import gymnasium
import torch


class Pucks:
    """Push a puck to the origin, and keep it there. A step costs its distance from there."""

    single_observation_space = gymnasium.spaces.Box(-5, 5, (4,))
    single_action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs: int, device: str = "cpu") -> None:  # env.kwargs.device=cuda
        self.num_envs, self.device = num_envs, device
        self.generator = torch.Generator(device)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state = self.draw()
        self.steps = torch.zeros(self.num_envs, device=self.device)
        return self.state, {}

    def step(self, action: torch.Tensor) -> tuple:
        velocity = 0.9 * self.state[:, 2:] + 0.2 * action
        position = (self.state[:, :2] + 0.1 * velocity).clamp(-5, 5)
        final = torch.cat([position, velocity], 1)
        self.steps += 1
        truncated = self.steps == 50
        # Those that have ended start again at once, so their last observation goes in `info`.
        self.state = torch.where(truncated[:, None], self.draw(), final)
        self.steps *= ~truncated
        never = torch.zeros_like(truncated)
        return self.state, -position.norm(dim=1), never, truncated, {"final_obs": final}

    def draw(self) -> torch.Tensor:
        return torch.rand(self.num_envs, 4, generator=self.generator, device=self.device) * 2 - 1

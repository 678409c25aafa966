"""CartPole-v1 in torch. It steps all its copies at once, in the learner's process."""

import math

import gymnasium
import torch

GRAVITY, FORCE, SECONDS_PER_STEP = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_POLE = 0.1, 1.1, 0.5
LIMIT_OF_POSITION, LIMIT_OF_ANGLE, MOST_STEPS = 2.4, math.radians(12), 500


class TensorCartPole:
    single_observation_space = gymnasium.spaces.Box(-math.inf, math.inf, (4,))
    single_action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self.generator = num_envs, torch.Generator()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.state, self.steps = self.draw(), torch.zeros(self.num_envs)
        return self.state, {}

    def step(self, action: torch.Tensor) -> tuple:
        """The equations are those of Barto, Sutton and Anderson (1983), without friction."""
        _, speed, angle, spin = self.state.unbind(1)
        sine, cosine, share = angle.sin(), angle.cos(), POLE_MASS / TOTAL_MASS
        push = (2 * action - 1) * (FORCE / TOTAL_MASS) + share * HALF_POLE * spin.square() * sine
        turning = (GRAVITY * sine - cosine * push) / (HALF_POLE * (4 / 3 - share * cosine.square()))
        speeding = push - share * HALF_POLE * turning * cosine
        final = self.state + SECONDS_PER_STEP * torch.stack([speed, speeding, spin, turning], 1)
        terminated = (final[:, 0].abs() > LIMIT_OF_POSITION) | (final[:, 2].abs() > LIMIT_OF_ANGLE)
        self.steps += 1
        truncated = self.steps == MOST_STEPS
        done = terminated | truncated
        self.state = torch.where(done[:, None], self.draw(), final)
        self.steps *= ~done
        return self.state, torch.ones(self.num_envs), terminated, truncated, {"final_obs": final}

    def draw(self) -> torch.Tensor:
        return torch.empty(self.num_envs, 4).uniform_(-0.05, 0.05, generator=self.generator)

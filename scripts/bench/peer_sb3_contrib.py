"""sb3-contrib's side of a job: RecurrentPPO, with two 64x64 towers that each feed an LSTM."""

import gymnasium
import torch
from job import Job
from peer_sb3 import Record, make_envs, settings
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

WIDTH = 64


class Tower(BaseFeaturesExtractor):
    """Its own `net_arch` would put these layers after the LSTM."""

    def __init__(self, space: gymnasium.spaces.Box) -> None:
        super().__init__(space, WIDTH)
        first, second = nn.Linear(space.shape[0], WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layers = nn.Sequential(first, nn.Tanh(), second, nn.Tanh())

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.layers(obs)


if __name__ == "__main__":
    job = Job.given()
    torch.set_num_threads(job.threads)
    policy = {
        "features_extractor_class": Tower,
        "share_features_extractor": False,
        "lstm_hidden_size": WIDTH,
        "net_arch": [],
    }
    model = RecurrentPPO("MlpLstmPolicy", make_envs(job), policy_kwargs=policy, **settings(job))
    model.learn(job.steps, Record(job))

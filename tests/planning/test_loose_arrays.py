import torch
from torch import nn

from asyncrl.planning.planner import make_plan
from tests.config.test_config import compose


class Projecting(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.projection, self.offset = torch.randn(4, 8), torch.ones(8)
        self.register_buffer("gain", torch.randn(8))

    def forward(self, obs):
        return obs @ self.projection * self.gain + self.offset


def test_a_random_tensor_that_would_differ_between_actors_and_the_learner_is_named():
    values = compose("env.id=CartPole-v1")
    values["model"] = {"encoder": Projecting}
    named = [note.split()[2] for note in make_plan(values).notes]
    assert named == ["encoder.network.projection", "value_encoder.network.projection"]

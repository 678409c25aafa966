"""Layers that behave otherwise in training."""

import pytest
import torch
from torch import nn

import asyncrl


def noisy(space):
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.5))


@pytest.mark.parametrize("name", ["ppo", "impala", "appo"])
def test_the_ratio_is_one_with_dropout_and_batch_norm_whose_statistics_still_move(train, name):
    run = train(name, env="CartPole-v1", model={"encoder": noisy}, algo={"lr": 0, "max_lag": 0})
    assert all(row["learner/approx_kl"] < 1e-10 for row in run.metrics)
    model = asyncrl.load(run).model
    for encoder in (model.encoder, model.value_encoder):
        assert encoder.network[1].num_batches_tracked == len(run.metrics) == 4


def test_a_policy_leaves_a_live_model_in_its_mode_and_follows_its_weights(train):
    model = asyncrl.load(train(env="CartPole-v1", model={"encoder": noisy})).model.train()
    policy, obs = asyncrl.Policy(model), [0.1] * 4
    first = policy.value(obs)
    assert policy.value(obs) == first and policy.act(obs) in (0, 1)
    assert all(layer.training for layer in model.modules())
    with torch.no_grad():
        model.value_head.bias += model.reward_scale
    assert policy.value(obs) == pytest.approx(first + 1)


def test_a_policy_leaves_a_live_model_on_its_device(train):
    model = asyncrl.load(train(env="CartPole-v1")).model.to("meta")
    asyncrl.Policy(model)
    assert {x.device.type for x in model.state_dict().values()} == {"meta"}

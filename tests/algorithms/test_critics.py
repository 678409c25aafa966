"""TQC, CrossQ and DroQ, against naive forms of their maths."""

import copy

import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import asyncrl
from asyncrl.algorithms.crossq import BatchRenorm
from asyncrl.models.config import ModelConfig
from tests.batches import OBSERVATIONS, transitions


def made(algorithm, **settings):
    config = algorithm.Config(**settings)
    model = algorithm.Model(OBSERVATIONS, Box(-1, 1, (2,)), ModelConfig([8, 8]), config)
    return algorithm(model, config), model, transitions(shape=(1, 6)).rows().map(torch.as_tensor)


def test_tqc_drops_the_highest_quantiles_of_all_and_has_the_quantile_huber_loss():
    learner, model, batch = made(asyncrl.TQC, quantiles=4, dropped=1, temperature=0.3)
    batch.weight, batch.reward = torch.rand(6), 2 * batch.reward
    torch.manual_seed(0)
    loss = learner.critic_loss(model, batch, features := model.features(batch.obs))
    torch.manual_seed(0)
    action, log_prob = model.sample(following := model.features(batch.next_obs))
    values, ahead, terms = (
        model.critics(features, batch.action),
        model.critics(following, action),
        [],
    )
    for row in range(6):
        for atom in sorted(ahead[:, row].flatten().tolist())[:6]:
            target = batch.reward[row] + batch.discount[row] * (atom - 0.3 * log_prob[row])
            for value, level in zip(values[:, row].flatten(), [1, 3, 5, 7] * 2, strict=True):
                error = (target - value).item()
                huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
                terms.append(batch.weight[row] * abs(level / 8 - (error < 0)) * huber)
    assert loss.item() == pytest.approx(sum(terms).item() / len(terms), rel=1e-5)


def test_crossq_has_no_target_and_normalises_both_ends_together():
    learner, model, batch = made(asyncrl.CrossQ, temperature=0.3)
    assert learner.target is None and not learner.state_dict()["targets"]
    critics = copy.deepcopy(model.critics)
    torch.manual_seed(0)
    loss = learner.critic_loss(model, batch, model.features(batch.obs))
    torch.manual_seed(0)
    action, log_prob = model.sample(model.features(batch.next_obs))
    x = torch.cat([torch.cat([batch.obs, batch.action], 1), torch.cat([batch.next_obs, action], 1)])
    values = torch.stack([critic(x)[:, 0] for critic in critics])
    target = batch.reward + batch.discount * (values[:, 6:].amin(0) - 0.3 * log_prob)
    assert loss.item() == pytest.approx((values[:, :6] - target).square().mean().item(), rel=1e-5)
    learner.update(transitions())
    assert model.critics[0][0].steps == 4  # The actor's pass is not one of them.


def test_batch_renorm_is_batch_norm_and_then_gives_what_its_running_statistics_would():
    layer, x = BatchRenorm(3, warm_up=1), torch.randn(50, 3) + 0.5
    torch.testing.assert_close(layer(x), nn.BatchNorm1d(3, eps=1e-3)(x))
    expected = copy.deepcopy(layer).eval()(x)
    torch.testing.assert_close(output := layer(x.requires_grad_()), expected)
    assert torch.autograd.grad(output.sum(), x)[0].abs().max() < 1e-5


def test_droq_has_dropout_in_its_targets_but_not_in_a_loaded_value():
    learner, model, batch = made(asyncrl.SAC, critic_dropout=0.5, critic_layer_norm=True)
    features = model.features(batch.obs)
    for critics, options in (learner.target, {}), (model.critics, {"frozen": True}):
        assert not torch.equal(*(critics(features, batch.action, **options) for _ in range(2)))
    policy = asyncrl.Policy(model)
    assert policy.value([0.0] * 4) == policy.value([0.0] * 4)


def test_a_frozen_ensemble_passes_gradients_to_the_action_alone():
    _, model, batch = made(asyncrl.REDQ, critic_layer_norm=True)
    action, features = batch.action.requires_grad_(), model.features(batch.obs)
    members = torch.tensor([7, 2])
    values = model.critics(features, action, members, frozen=True)
    values.sum().backward()
    assert action.grad.any() and all(x.grad is None for x in model.critics.parameters())
    torch.testing.assert_close(values, model.critics(features, action)[members])

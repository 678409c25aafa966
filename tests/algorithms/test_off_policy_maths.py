"""Targets, gradients and noise against references that are written out plainly."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions

import asyncrl
from asyncrl import Batch
from asyncrl.models.config import ModelConfig
from asyncrl.models.critics import Critics
from asyncrl.models.observations import shifted

VECTOR = spaces.Box(-1, 1, (2,))


def make(algorithm, **settings):
    torch.manual_seed(0)
    config = algorithm.Config(learning_starts=0, **settings)
    actions = spaces.Discrete(3) if algorithm is asyncrl.DQN else VECTOR
    model = algorithm.Model(VECTOR, actions, ModelConfig(hidden=[16]), config)
    return algorithm(model, config), model


def rows(count=32, discrete=False):
    return Batch(
        obs=torch.randn(count, 2),
        action=torch.randint(3, (count,)) if discrete else torch.rand(count, 2) * 2 - 1,
        reward=torch.randn(count),
        discount=torch.full((count,), 0.5),
        next_obs=torch.randn(count, 2),
    )


def set_q(model, values):
    model.head.weight.data.zero_()
    model.head.bias.data = torch.tensor(values)


@pytest.mark.parametrize(
    ("double", "mask", "target"),
    [
        (False, [1, 0, 1], 1.0),
        (False, None, 50.0),
        (True, [1, 0, 1], 0.5),
        (True, [0, 1, 1], 1.0),
        (True, [0, 0, 0], 0.5),
    ],
)
def test_dqns_target_takes_the_best_legal_action(double, mask, target):
    learner, model = make(asyncrl.DQN, dueling=False, double=double)
    set_q(learner.target, [1.0, 100.0, 2.0])
    set_q(model, [9.0, 7.0, 8.0])
    batch = Batch(rows(1), reward=torch.zeros(1))
    if mask:
        batch.next_action_mask = torch.tensor([mask]).bool()
    assert learner.returns(model, batch).item() == target


def test_a_dueling_head_adds_centred_advantages_to_a_value():
    _, model = make(asyncrl.DQN)
    set_q(model, [1.0, 2.0, 6.0, 10.0])
    assert model(torch.zeros(1, 2)).tolist() == [[8, 9, 13]]


def test_each_env_explores_at_ape_xs_rate_once_the_schedule_ends():
    _, model = make(asyncrl.DQN, epsilon=0.4, epsilon_spread=7, epsilon_steps=100, dueling=False)
    model.env_count.fill_(8)
    final = np.array([0.4 ** (1 + min(i, 7)) for i in range(10)])
    for steps, expected in [(0, np.ones(10)), (50, (1 + final) / 2), (500, final)]:
        model.env_steps.fill_(steps)
        assert model.epsilon(torch.arange(10)).numpy() == pytest.approx(expected, abs=1e-6)
    set_q(model, [1.0, 0.0, 0.0])
    inputs = Batch(obs=torch.zeros(20_000, 2), env=torch.arange(20_000) % 2)
    odd = (model.act(inputs, False)["action"] != 0).view(-1, 2).float().mean(0)
    assert odd.numpy() == pytest.approx(final[:2] * 2 / 3, abs=0.015)


@pytest.mark.parametrize(("loss", "expected"), [("l1", 1.0), ("l2", 2.375), ("huber", 0.6875)])
def test_the_loss_is_weighted_and_its_errors_are_the_priorities(loss, expected):
    learner, _ = make(asyncrl.DQN, loss=loss)
    learner.module_id = "default"
    batch = Batch(rows(2), id=torch.tensor([7, 9]), weight=torch.tensor([1, 0.5]))
    found = learner.regress(batch, torch.tensor([0.5, -3]), torch.zeros(2))
    assert found.item() == expected
    np.testing.assert_equal(learner.take_priorities()["default"], ([7, 9], [0.5, 3]))
    with pytest.raises(ValueError, match=r"shapes are \[2, 1\] and \[2\]"):
        learner.regress(batch, torch.zeros(2, 1), torch.zeros(2))


@pytest.mark.parametrize(("tau", "every"), [(1.0, 3), (0.1, 1)])
def test_targets_move_softly_or_are_copied(tau, every):
    learner, model = make(asyncrl.DQN, tau=tau, target_every=every, lr=0.1)
    expected = model.head.bias.detach().clone()
    for step in range(1, 8):
        learner.update(rows(discrete=True))
        if step % every == 0:
            expected = (1 - tau) * expected + tau * model.head.bias.detach()
        torch.testing.assert_close(learner.target.head.bias, expected)


def one_critic(critics, i, features, action):
    x = torch.cat([features, action], 1)
    for depth, (weight, bias) in enumerate(zip(critics.weights, critics.biases, strict=True)):
        x = (getattr(x, critics._activation)() if depth else x) @ weight[i] + bias[i]
    return x[:, 0]


def test_an_ensemble_equals_its_critics_one_by_one():
    critics, batch = Critics(5, [4, 8, 8, 1], "relu"), rows()
    each = torch.stack([one_critic(critics, i, batch.obs, batch.action) for i in range(5)])
    torch.testing.assert_close(critics(batch.obs, batch.action), each)
    torch.testing.assert_close(critics(batch.obs, batch.action, torch.tensor([3, 1])), each[[3, 1]])


def gradients(loss, module):
    return torch.autograd.grad(loss, list(module.parameters()), retain_graph=True)


@pytest.mark.parametrize("algorithm", [asyncrl.DDPG, asyncrl.TD3])
def test_one_loss_gives_the_gradients_of_the_papers_two(algorithm):
    (learner, model), batch = make(algorithm), rows()
    learner.target.actor.head.bias.data += 1
    count, obs, target = model.critics.count, batch.obs, learner.target
    torch.manual_seed(1)
    loss = learner.loss(model, batch)
    torch.manual_seed(1)
    noise = (learner.config.target_noise * torch.randn(32, 2)).clamp(-0.5, 0.5)
    action = (target.actor(batch.next_obs)[0].tanh() + noise).clamp(-1, 1)
    values = [one_critic(target.critics, i, batch.next_obs, action) for i in range(count)]
    y = batch.reward + 0.5 * torch.stack(values).min(0).values
    errors = [one_critic(model.critics, i, obs, batch.action) - y for i in range(count)]
    critic_loss = torch.stack(errors).square().mean()
    actor_loss = -one_critic(model.critics, 0, obs, model.actor(obs)[0].tanh()).mean()
    for own, module in [(critic_loss, model.critics), (actor_loss, model.actor)]:
        torch.testing.assert_close(gradients(loss, module), gradients(own, module))


def test_td3s_actor_moves_at_every_second_step():
    (learner, model), moved = make(asyncrl.TD3), []
    for _ in range(4):
        before = copy.deepcopy(model)
        learner.update(rows())
        moved.append(not torch.equal(before.actor.head.bias, model.actor.head.bias))
        assert not torch.equal(before.critics.biases[0], model.critics.biases[0])
    assert moved == [True, False, True, False]


@pytest.mark.parametrize("sde", [False, True])
@pytest.mark.parametrize("algorithm", [asyncrl.SAC, asyncrl.REDQ])
def test_one_loss_gives_the_gradients_of_the_soft_papers_three(algorithm, sde):
    (learner, model), batch = make(algorithm, temperature=0.3, sde=sde), rows()
    count, redq = model.critics.count, algorithm is asyncrl.REDQ

    def sample(obs):
        mean, hidden = model.actor(obs)
        normal = distributions.Normal(mean, model.log_deviation(hidden).exp())
        squashed = distributions.TransformedDistribution(normal, distributions.TanhTransform(1))
        return (action := squashed.rsample()), squashed.log_prob(action).sum(1)

    def each(critics, obs, action, members=range(count)):
        return torch.stack([one_critic(critics, i, obs, action) for i in members])

    torch.manual_seed(1)
    loss = learner.loss(model, batch)
    torch.manual_seed(1)
    action, log_prob = sample(batch.next_obs)
    members = torch.randperm(count)[:2] if redq else range(count)
    least = each(learner.target, batch.next_obs, action, members).min(0).values
    y = (batch.reward + 0.5 * (least - 0.3 * log_prob)).detach()
    critic_loss = (each(model.critics, batch.obs, batch.action) - y).square().mean()
    action, log_prob = sample(batch.obs)
    values = each(model.critics, batch.obs, action)
    actor_loss = (0.3 * log_prob - (values.mean(0) if redq else values.min(0).values)).mean()
    for own, module in [(critic_loss, model.critics), (actor_loss, model.actor)]:
        torch.testing.assert_close(gradients(loss, module), gradients(own, module))
    (found,) = torch.autograd.grad(loss, model.log_temperature)
    assert found.item() == pytest.approx(-(log_prob.mean().item() - 2), abs=1e-5)


def noise_over_time(model, steps, envs=500):
    """`[time, env]` of one action's noise, with the envs in another order at each step."""
    history, obs = [], torch.full((envs, 2), 0.5)
    mean = model.act(Batch(obs=obs), True)["action"]
    for t in steps:
        order = torch.randperm(envs)
        inputs = Batch(obs=obs, env=order, episode_step=torch.full((envs,), t))
        history.append((model.act(inputs, False)["action"] - mean)[order.argsort(), 0])
    return torch.stack(history).detach()


@pytest.mark.parametrize(
    ("settings", "likeness"),
    [
        ({}, [0, 0, 0, 0]),
        ({"noise": "ou", "ou_theta": 0.2}, [0.8, 0.8, 0.8, 0]),
        ({"sde": True, "sde_steps": 3}, [1, 1, 0, 0]),
    ],
)
@pytest.mark.parametrize("algorithm", [asyncrl.DDPG, asyncrl.SAC])
def test_noise_lasts_within_each_envs_episode(algorithm, settings, likeness):
    _, model = make(algorithm, **settings)
    noise = noise_over_time(model, [0, 1, 2, 3, 0])
    assert torch.corrcoef(noise).diagonal(1).numpy() == pytest.approx(likeness, abs=0.12)


@pytest.mark.parametrize("kind", [{}, {"noise": "ou"}, {"sde": True}])
def test_noise_is_annealed(kind):
    _, model = make(asyncrl.DDPG, noise_std=0.2, noise_final_std=0.1, noise_steps=100, **kind)
    for steps, deviation in [(0, 0.2), (50, 0.15), (900, 0.1)]:
        model.env_steps.fill_(steps)
        assert noise_over_time(model, [0, 1], 2000)[1].std() == pytest.approx(deviation, rel=0.06)


def test_gsde_acts_with_the_deviation_that_sac_trains_with():
    _, model = make(asyncrl.SAC, sde=True)
    obs = torch.full((4000, 2), 0.5)
    inputs = Batch(obs=obs, env=torch.arange(4000), episode_step=torch.zeros(4000))
    acted, trained = model.act(inputs, False)["action"], model.sample(obs)[0]
    torch.testing.assert_close(acted.std(0), trained.std(0), rtol=0.06, atol=0)


def test_the_warm_up_is_uniform_and_the_mean_can_be_bounded():
    _, model = make(asyncrl.SAC, random_steps=10, mean_bound=1.0)
    model.actor.head.bias.data += 100
    inputs = Batch(obs=torch.zeros(4000, 2), env=torch.arange(4000))
    action = model.act(inputs, False)["action"].detach()
    assert [action.mean(), action.var()] == pytest.approx([0, 1 / 3], abs=0.02)
    assert model.act(inputs, True)["action"].max().item() == pytest.approx(np.tanh(1))


def test_a_shift_is_a_crop_of_the_padded_image():
    images = torch.randn(200, 3, 6, 7)
    padded, seen = torch.nn.functional.pad(images, [2] * 4, mode="replicate"), set()
    for moved, whole in zip(shifted(images, 2), padded, strict=True):
        crops = {
            (y, x)
            for y in range(5)
            for x in range(5)
            if whole[:, y : y + 6, x : x + 7].equal(moved)
        }
        assert len(crops) == 1
        seen |= crops
    assert len(seen) == 25
